//! Errors by group, and over groups.

use std::collections::BTreeMap;
use std::path::Path;

use dryserve_workloads::Table;
use serde::Serialize;
use serde::ser::SerializeMap;

use super::point::Row;
use super::{Error, Figures, Metric, PhaseError, Point};

/// Other simulators' predictions, in a file beside the points.
const PEER_FILE: &str = "peer_predictions.csv";
/// A peer that is this many times off saw an overload where there was none. The point is left out
/// of its comparison, in its favour.
const FALSE_OVERLOAD: f64 = 100.0;

/// A point, and what was predicted for it.
#[derive(Debug, Clone)]
pub struct Prediction {
    /// The point.
    pub point: Point,
    /// The prediction, or why there is none.
    pub figures: Result<Figures, String>,
}

impl Serialize for Prediction {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &self.point.id)?;
        match &self.figures {
            Ok(figures) => {
                map.serialize_entry("predicted", figures)?;
                map.serialize_entry("measured", &self.point.measured)?;
            }
            Err(reason) => map.serialize_entry("skipped", reason)?,
        }
        map.end()
    }
}

/// The points of one GPU, model and engine.
#[derive(Debug, Clone, Serialize)]
pub struct Group {
    /// The GPU, as the file names it.
    pub gpu: String,
    /// The model.
    pub model: String,
    /// The engine.
    pub engine: String,
    /// Its points that have both a prediction and a measurement.
    pub points: usize,
    /// Their mean absolute percentage error.
    pub mape: Figures,
}

/// The errors of a set of points.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Score {
    /// The mean over groups of each group's mean absolute percentage error.
    pub mape: Figures,
    /// The groups.
    pub groups: Vec<Group>,
}

impl Score {
    /// Scores each point's `predicted` figures against its measured ones.
    pub fn new<'a>(predicted: impl IntoIterator<Item = (&'a Point, Figures)>) -> Self {
        let mut errors = BTreeMap::<_, Vec<Figures>>::new();
        for (
            Point {
                recipe, measured, ..
            },
            figures,
        ) in predicted
        {
            let error = figures.errors_pct(measured);
            if error != Figures::default() {
                errors
                    .entry((&recipe.gpu, recipe.model_name(), &recipe.engine))
                    .or_default()
                    .push(error);
            }
        }
        let groups = errors
            .into_iter()
            .map(|((gpu, model, engine), errors)| Group {
                gpu: gpu.clone(),
                model: model.to_owned(),
                engine: engine.clone(),
                points: errors.len(),
                mape: Figures::mean(&errors),
            });
        let groups: Vec<_> = groups.collect();
        Self {
            mape: Figures::mean(&groups.iter().map(|group| group.mape).collect::<Vec<_>>()),
            groups,
        }
    }

    /// The points that were scored.
    pub fn points(&self) -> usize {
        self.groups.iter().map(|group| group.points).sum()
    }
}

/// Another simulator and dryserve, on the figures of known set-ups that both predicted.
#[derive(Debug, Clone, Serialize)]
pub struct Peer {
    /// Its name.
    pub name: String,
    /// The points.
    pub points: usize,
    /// Its error.
    pub theirs: Figures,
    /// dryserve's.
    pub ours: Figures,
}

/// Every score of a points file.
#[derive(Debug, Clone, Serialize)]
pub struct Errors {
    /// The points whose set-up is known.
    pub known_setup: Score,
    /// Those whose set-up is partly known.
    pub partial_setup: Score,
    /// The peers whose predictions lie beside the file.
    pub peers: Vec<Peer>,
    /// Recorded steps, if any were given.
    pub steps: Vec<PhaseError>,
}

/// The predictions for a points file, and their errors.
#[derive(Debug, Clone, Serialize)]
pub struct Validation {
    /// One for each row, in order.
    pub points: Vec<Prediction>,
    /// Their errors.
    pub errors: Errors,
}

impl Validation {
    pub(super) fn new(
        path: &Path,
        points: Vec<Prediction>,
        steps: Vec<PhaseError>,
    ) -> Result<Self, Error> {
        let predicted = |known: bool| {
            let points = points
                .iter()
                .filter(move |prediction| prediction.point.known_setup == known);
            points.filter_map(|prediction| {
                Some((&prediction.point, *prediction.figures.as_ref().ok()?))
            })
        };
        let compare = |(name, theirs): (String, PeerFigures)| {
            let both = predicted(true).filter_map(|(point, ours)| {
                let theirs = Figures::from_fn(|metric| theirs.get(&point.id)?[metric as usize]);
                let error = theirs.errors_pct(&point.measured).get(Metric::Ttft);
                let ours = Figures::from_fn(|metric| theirs.get(metric).and(ours.get(metric)));
                (error < Some(100.0 * FALSE_OVERLOAD)).then_some(((point, theirs), (point, ours)))
            });
            let (theirs, ours): (Vec<_>, Vec<_>) = both.unzip();
            let (theirs, ours) = (Score::new(theirs), Score::new(ours));
            (theirs.points() > 0).then(|| Peer {
                name,
                points: theirs.points(),
                theirs: theirs.mape,
                ours: ours.mape,
            })
        };
        let errors = Errors {
            steps,
            known_setup: Score::new(predicted(true)),
            partial_setup: Score::new(predicted(false)),
            peers: read_peers(&path.with_file_name(PEER_FILE))?
                .into_iter()
                .filter_map(compare)
                .collect(),
        };
        Ok(Self { points, errors })
    }
}

/// One peer's predictions by point, in the order of [`Metric::ALL`].
type PeerFigures = BTreeMap<String, [Option<f64>; 4]>;

fn read_peers(path: &Path) -> Result<BTreeMap<String, PeerFigures>, Error> {
    let mut peers = BTreeMap::<_, PeerFigures>::new();
    if !path.is_file() {
        return Ok(peers);
    }
    let mut table = Table::open(path, &["id", "peer", "metric", "predicted"])?;
    while table.next_row()? {
        let row = Row(&table);
        if let Some(metric) = Metric::ALL
            .into_iter()
            .find(|metric| metric.key() == row.text("metric"))
        {
            let figures = peers
                .entry(row.text("peer"))
                .or_default()
                .entry(row.text("id"))
                .or_default();
            figures[metric as usize] = row.number("predicted")?;
        }
    }
    Ok(peers)
}
