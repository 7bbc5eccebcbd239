//! Which of a file's columns or keys holds what.

use dryserve_sim::UnknownName;

use super::format::TraceField::{self, *};
use super::format::{CUSTOM, FORMATS, MOONCAKE, TraceFormat, VLLM_BENCH};
use super::names::{BUCKET_NAMES, ROLES, USUAL_NAMES, USUAL_TIMES, is_count_name, split_unit};
use crate::csv_table::normalise;
use crate::error::{Error, quote, quote_all};
use crate::number::TimeUnit;
use crate::options::WorkloadOptions;

/// What the token columns beside a count of requests hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum BucketTokens {
    Summed,
    OfEach,
}

/// A column or key that is read.
#[derive(Debug, Clone, Copy)]
pub(super) struct TraceColumn {
    pub(super) field: TraceField,
    pub(super) unit: Option<TimeUnit>,
}

/// A format, with the user's choices and the names that one file has.
#[derive(Debug, Clone)]
pub(super) struct TraceLayout {
    pub(super) format: &'static TraceFormat,
    /// Each `--trace-column`. An empty name says that no column holds the field.
    chosen: Vec<(TraceField, String)>,
    /// `--trace-time-unit`.
    chosen_unit: Option<TimeUnit>,
    /// The file's columns, or the keys of its first record.
    names: Vec<String>,
    /// The fields that go by the format's own names, and so by no usual one.
    own: Vec<TraceField>,
    /// Whether its rows count requests, rather than being one each.
    has_counts: bool,
}

impl TraceLayout {
    /// The user's choices alone.
    pub(super) fn new(options: &WorkloadOptions) -> Result<Self, Error> {
        let mut chosen = Vec::new();
        for choice in &options.trace_column {
            let Some((role, name)) = choice.split_once('=') else {
                let message = format!("--trace-column takes ROLE=NAME, not {}", quote(choice));
                return Err(Error::Options(message));
            };
            let known = ROLES
                .iter()
                .find(|(known, _)| normalise(known) == normalise(role));
            let Some(&(_, field)) = known else {
                return Err(
                    UnknownName::new("column role", role, ROLES.map(|(role, _)| role)).into(),
                );
            };
            chosen.push((field, name.trim().to_owned()));
        }
        let chosen_unit = options.trace_time_unit;
        Ok(Self {
            format: &CUSTOM,
            chosen,
            chosen_unit,
            names: Vec::new(),
            own: Vec::new(),
            has_counts: false,
        })
    }

    /// The layout of a file with these column names or keys, if it is a trace.
    pub(super) fn recognise(&self, names: &[String], json: bool) -> Option<Self> {
        let keys: Vec<String> = names.iter().map(|name| normalise(name)).collect();
        let has = |wanted: &&str| keys.iter().any(|key| key == wanted);
        let known = FORMATS
            .iter()
            .find(|f| (json || !f.json_only) && f.signature.iter().all(has));
        let format = known.unwrap_or(&CUSTOM);
        // A log's first record need not be a request, so it does not show what the log has.
        let is_used = |name| format.request_kind.is_some() || has(name);
        let own = format
            .fields
            .iter()
            .filter(|(name, _)| is_used(name))
            .map(|&(_, field)| field);
        let mut layout = Self {
            format,
            names: names.to_vec(),
            own: own.collect(),
            ..self.clone()
        };
        layout.has_counts = layout.has(Requests) || layout.own.contains(&Buckets);
        let is_trace = known.is_some() || (layout.has(Input) && layout.has(Output));
        is_trace.then_some(layout)
    }

    /// What the column or key `name` holds, if it is read.
    ///
    /// The user's choice comes first, then the format's own names, and then the usual ones.
    pub(super) fn column(&self, name: &str) -> Option<TraceColumn> {
        let whole = normalise(name);
        let (stem, named_unit) = split_unit(name);
        let is_name = |known: &str| known == whole || known == stem;
        let mut format_unit = None;
        let field = if let Some(field) = self.chosen_field(&whole) {
            field
        } else if let Some(field) = self.format_field(is_name) {
            format_unit = self.format.unit;
            field
        } else if let Some(field) = self.usual_field(is_name) {
            field
        } else if self.may_count_requests() && is_count_name(&whole) {
            Requests
        } else {
            return None;
        };
        let stated_unit = match field {
            Time | End => self.chosen_unit.or(named_unit),
            _ => named_unit.or(self.chosen_unit),
        };
        Some(TraceColumn {
            field,
            unit: stated_unit.or(format_unit),
        })
    }

    fn chosen_field(&self, normalised: &str) -> Option<TraceField> {
        for (field, name) in &self.chosen {
            if !name.is_empty() && normalise(name) == normalised {
                return Some(*field);
            }
        }
        None
    }

    fn format_field(&self, is_name: impl Fn(&str) -> bool) -> Option<TraceField> {
        for &(name, field) in self.format.fields {
            if is_name(name) && !self.is_chosen(field) {
                return Some(field);
            }
        }
        None
    }

    fn usual_field(&self, is_name: impl Fn(&str) -> bool) -> Option<TraceField> {
        let fits = |field, names: &str| names.split(' ').any(&is_name) && !self.is_chosen(field);
        for (field, names) in USUAL_NAMES {
            if !self.own.contains(&field) && fits(field, names) {
                return Some(field);
            }
        }
        if self.has_counts {
            for (field, names) in BUCKET_NAMES {
                // A name such as `hour` is a bucket's start only if no other column is.
                if fits(field, names) && !(field == Time && self.has_usual_time()) {
                    return Some(field);
                }
            }
        }
        None
    }

    fn may_count_requests(&self) -> bool {
        let has_fixed_keys = self.format.json_only && self.format.name != MOONCAKE.name;
        !has_fixed_keys && !self.is_chosen(Requests)
    }

    /// Whether the user has said which column holds `field`, or that none does.
    pub(super) fn is_chosen(&self, field: TraceField) -> bool {
        self.chosen.iter().any(|(chosen, _)| *chosen == field)
    }

    fn has(&self, field: TraceField) -> bool {
        self.names_of(field).next().is_some()
    }

    fn has_usual_time(&self) -> bool {
        let is_time = |name: &String| {
            USUAL_TIMES
                .split(' ')
                .any(|time| time == split_unit(name).0)
        };
        self.names.iter().any(is_time)
    }

    /// What the token columns hold, if its rows count requests.
    pub(super) fn bucket_tokens(&self) -> Option<BucketTokens> {
        let is_of_each = |name: &String| {
            let name = normalise(name);
            ["len", "isl", "avg", "mean", "average", "perreq"]
                .iter()
                .any(|word| name.contains(word))
        };
        let tokens = if self.names_of(Input).any(is_of_each) {
            BucketTokens::OfEach
        } else {
            BucketTokens::Summed
        };
        self.has_counts.then_some(tokens)
    }

    /// Whether a think time takes its unit from `--trace-time-unit`.
    pub(super) fn may_have_bare_pauses(&self) -> bool {
        let mut pauses = self
            .names_of(Delay)
            .chain(self.names_of(WaitAfter))
            .peekable();
        // Only later turns have a delay, so the first JSON record need not show it.
        pauses.peek().is_none() || pauses.any(|name| split_unit(name).1.is_none())
    }

    fn names_of(&self, field: TraceField) -> impl Iterator<Item = &String> {
        self.names
            .iter()
            .filter(move |name| self.column(name).is_some_and(|c| c.field == field))
    }

    /// Refuses a chosen column that is missing, and two columns that could hold the same thing.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.format.name == VLLM_BENCH && (!self.chosen.is_empty() || self.chosen_unit.is_some())
        {
            return Err(
                "--trace-column and --trace-time-unit do not apply to a benchmark result".into(),
            );
        }
        for (field, name) in self.chosen.iter().filter(|(_, name)| !name.is_empty()) {
            // Only later turns have a delay, so the first JSON record need not show it.
            if *field != Delay
                && self
                    .names_of(*field)
                    .all(|known| normalise(known) != normalise(name))
            {
                return Err(UnknownName::new("column", name, &self.names).to_string());
            }
        }
        if !self.has_counts && self.has(End) {
            return Err(
                "an `end` is for rows that count requests: give --trace-column requests=NAME"
                    .into(),
            );
        }
        // A server's own log is read by its format's names alone.
        if self.format.request_kind.is_some() {
            return Ok(());
        }
        for (role, field) in ROLES {
            let names: Vec<_> = self.names_of(field).collect();
            if names.len() > 1 {
                return Err(format!(
                    "{} could each be the {role}: keep one, or choose with --trace-column \
                     {role}=NAME",
                    quote_all(names)
                ));
            }
        }
        Ok(())
    }

    /// Whether nothing but Mooncake's habit says that the times are in milliseconds.
    pub(super) fn assumes_milliseconds(&self) -> bool {
        self.format.name == MOONCAKE.name
            && self.chosen_unit.is_none()
            && self.names_of(Time).any(|name| split_unit(name).1.is_none())
    }

    /// Those of a user's own columns that play no part, quoted.
    pub(super) fn unused_names(&self) -> Option<String> {
        if self.format.name != CUSTOM.name {
            return None;
        }
        let is_unused = |name: &&String| !name.is_empty() && self.column(name).is_none();
        let unused = quote_all(self.names.iter().filter(is_unused));
        (!unused.is_empty()).then_some(unused)
    }

    /// Why a file with these names is not a trace.
    pub(super) fn mismatch(&self, names: &[String]) -> String {
        let layout = Self {
            names: names.to_vec(),
            ..self.clone()
        };
        if let Err(fault) = layout.check() {
            return fault;
        }
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        if has("total_input_tokens") && !names.iter().any(|name| is_count_name(&normalise(name))) {
            return "this benchmark result has no requests: save it with --save-detailed"
                .to_owned();
        }
        let among = if names.is_empty() {
            "its columns or keys".to_owned()
        } else {
            quote_all(names)
        };
        format!(
            "this is no known trace format: found no input and output lengths among {among}; name \
             them with --trace-column input=NAME --trace-column output=NAME"
        )
    }
}
