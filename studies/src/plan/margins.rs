//! The margins with which a fleet must meet the targets before a plan recommends it.
//!
//! One run that passes proves little: the cost model may be too hopeful, the seed kind, and the
//! sample too short. So a fleet is tried with its steps slowed by the model's error. The first such
//! run, the *screen*, rules most fleets out. Those that pass it go on to the other runs.

use dryserve_reports::text::{count, number};

use super::Lab;
use super::kind::Kind;
use crate::jobs::{Figures, Job, Outcome};
use crate::sweep::{is_random, reseeded};
use crate::verdict::{Check, all_met, faults, keep_worst};
use crate::{Error, LoadForm, Scenario, Slowdown};

/// A number of seeds, and how many of their standard deviations above their mean one further run
/// stays with 99.5% confidence. That is Student's t, times the root of 1 + 1 / seeds.
struct Round {
    seeds: u32,
    deviations: f64,
}

/// A fleet with much to spare passes after the first round. One near its limit needs more.
const ROUNDS: [Round; 4] = [
    Round {
        seeds: 4,
        deviations: 6.53,
    },
    Round {
        seeds: 8,
        deviations: 3.71,
    },
    Round {
        seeds: 16,
        deviations: 3.04,
    },
    Round {
        seeds: 32,
        deviations: 2.79,
    },
];
/// The seeds from this step on are never used to choose a fleet.
pub(super) const FIRST_UNUSED_SEED: u32 = ROUNDS[ROUNDS.len() - 1].seeds + 1;
/// More seeds are not worth running if a target is nearer than this many standard deviations.
const HOPEFUL_DEVIATIONS: f64 = 2.0;
/// Nor are they if a round would come to more requests than this.
const MAX_ROUND_REQUESTS: u64 = 200_000;

/// A backlog has this many requests or sessions for each rank, so that its end hardly counts.
const BACKLOG_PER_RANK: f64 = 3000.0;
/// It is not measured if the most requests that it may have leave fewer than this for each rank.
const MIN_BACKLOG_PER_RANK: f64 = 500.0;
const MAX_BACKLOG_REQUESTS: f64 = 400_000.0;

/// What a fleet must do to pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Standard {
    /// Meet the targets with every margin.
    WithMargins,
    /// Meet them in one run, at the predicted speed.
    Bare,
}

/// Why a fleet does not pass.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Shortfall {
    /// The reason as a clause, such as `with slower steps, TTFT p99 is 1.2 s`.
    pub reason: String,
    /// The worst that each target fared. It is empty if the runs gave up first.
    pub checks: Vec<Check>,
}

/// A fleet that is being tried.
pub(super) struct Trial<'a> {
    pub lab: &'a Lab<'a>,
    pub kind: &'a Kind,
    pub replicas: u32,
    pub standard: Standard,
    /// Whether a run stops once it cannot pass. Otherwise a shortfall has its figures.
    pub gives_up: bool,
}

/// The figures of a fleet that passes, as `dryserve run` gives them.
pub(super) type Passed = Result<Box<Figures>, Shortfall>;

impl<'a> Trial<'a> {
    pub fn new(lab: &'a Lab<'a>, kind: &'a Kind, replicas: u32, standard: Standard) -> Self {
        Self {
            lab,
            kind,
            replicas,
            standard,
            gives_up: true,
        }
    }

    /// The run that rules most fleets out.
    pub fn screen(&self) -> Job {
        let scenario = self.scenario();
        match self.standard {
            Standard::WithMargins => self.slowed(self.lab.steady_job(&scenario)),
            Standard::Bare => Job {
                give_up: self.gives_up,
                ..Job::new(&scenario)
            },
        }
    }

    /// Runs the screen and then the rest.
    pub fn run(&self) -> Result<Passed, Error> {
        let screened = self.lab.run(vec![self.screen()])?.remove(0);
        self.confirm(screened)
    }

    /// Goes on from the outcome of the screen.
    pub fn confirm(&self, screened: Outcome) -> Result<Passed, Error> {
        let setting = self.screen_setting(&screened);
        let screened = match passing(screened, &setting) {
            Ok(figures) => figures,
            Err(shortfall) => return Ok(Err(shortfall)),
        };
        if self.standard == Standard::Bare {
            return Ok(Ok(screened));
        }
        // A sample that the screen lengthened must hold at its own length too.
        let scenario = self.scenario();
        let mut forms = vec![self.screen().form];
        if screened.is_lengthened {
            forms.push(LoadForm::Sample);
        }
        let is_random = is_random(&scenario, &self.lab.question.load);
        for &form in forms.iter().filter(|_| is_random) {
            if let Some(shortfall) = self.try_seeds(form)? {
                return Ok(Err(shortfall));
            }
        }

        let mut jobs = vec![Job {
            give_up: self.gives_up,
            ..Job::new(&scenario)
        }];
        if screened.is_lengthened {
            jobs.push(self.slowed(Job {
                form: LoadForm::Sample,
                ..Job::new(&scenario)
            }));
        }
        let backlog = self.backlog_job();
        jobs.extend(backlog.clone());
        let mut outcomes = self.lab.run(jobs)?;
        let throughput = backlog.and_then(|_| backlog_throughput(&outcomes.pop()?));
        if let Some(shortfall) = self.backlog_shortfall(throughput) {
            return Ok(Err(shortfall));
        }
        let as_predicted = outcomes.remove(0);
        if let Some(Err(shortfall)) = outcomes.pop().map(|own| passing(own, "with slower steps")) {
            return Ok(Err(shortfall));
        }
        Ok(passing(as_predicted, "at the predicted speed"))
    }

    /// The run that shows the fleet's throughput under a standing backlog, unless the load has no
    /// rate to keep up with or the fleet is too large to fill.
    ///
    /// A fleet whose throughput then is under the rate never recovers once it falls behind. That
    /// can be far under the rate at which it first falls behind, since a backlog can push the
    /// sessions' prefixes out of the KV cache.
    pub fn backlog_job(&self) -> Option<Job> {
        let question = self.lab.question;
        question.sustained_rate?;
        let requests = &question.load.workload.requests;
        let starts = requests.iter().filter(|request| !request.follow_up).count();
        let turns = requests.len() as f64 / starts.max(1) as f64;
        let scenario = question.at_rate(&self.scenario(), 1.0);
        let ranks = (self.replicas + self.kind.prefill_replicas())
            * scenario.deployment.data_parallel_size.unwrap_or(1);
        if MIN_BACKLOG_PER_RANK * turns * f64::from(ranks) > MAX_BACKLOG_REQUESTS {
            return None;
        }
        let per_rank = BACKLOG_PER_RANK.max(MIN_BACKLOG_PER_RANK * turns);
        let wanted = (per_rank * f64::from(ranks)).max(requests.len() as f64);
        let form = LoadForm::Backlog(wanted.min(MAX_BACKLOG_REQUESTS) as u32);
        Some(Job {
            form,
            slowdown: self.kind.slowdown,
            ..Job::new(&scenario)
        })
    }

    fn backlog_shortfall(&self, throughput: Option<f64>) -> Option<Shortfall> {
        let rate = self.lab.question.sustained_rate? * self.kind.rate_factor;
        let throughput = throughput.filter(|&throughput| throughput <= rate)?;
        let reason = format!(
            "it would never work off a backlog, under which it serves {} of the {} requests a second",
            number(throughput),
            number(rate)
        );
        Some(Shortfall {
            reason,
            checks: vec![Check::of_queue(true)],
        })
    }

    /// Runs further seeds until it is clear whether another one would pass.
    fn try_seeds(&self, form: LoadForm) -> Result<Option<Shortfall>, Error> {
        let scenario = self.scenario();
        let mut runs: Vec<Vec<Check>> = Vec::new();
        let mut bounds = Vec::new();
        let mut requests = 0;
        for round in &ROUNDS {
            if requests * u64::from(round.seeds) > MAX_ROUND_REQUESTS {
                break;
            }
            let seeds = reseeded(&scenario, runs.len() as u32 + 1..round.seeds + 1);
            let jobs = seeds.map(|seeded| {
                self.slowed(Job {
                    form,
                    ..Job::new(&seeded)
                })
            });
            for outcome in self.lab.run(jobs.collect())? {
                match passing(outcome, "under another seed") {
                    Ok(run) => {
                        requests = run.summary.requests();
                        runs.push(run.judgement.checks);
                    }
                    Err(shortfall) => return Ok(Some(shortfall)),
                }
            }
            bounds = self.upper_bounds(&runs, round.deviations);
            if all_met(&bounds) {
                return Ok(None);
            }
            if !all_met(&self.upper_bounds(&runs, HOPEFUL_DEVIATIONS)) {
                break;
            }
        }
        let near = bounds
            .iter()
            .filter(|check| !check.met)
            .map(|check| &*check.name);
        let reason = format!(
            "{} varies so much between seeds that one may miss the target",
            near.collect::<Vec<_>>().join(" and ")
        );
        Ok(Some(Shortfall {
            reason,
            checks: bounds,
        }))
    }

    /// Each target's check, with a strain that is so many standard deviations above the mean.
    fn upper_bounds(&self, runs: &[Vec<Check>], deviations: f64) -> Vec<Check> {
        let slos = self.kind.scenario.slo.len();
        let targets = runs[0].iter().take_while(|check| check.latency().is_some());
        let mut bounds = Vec::new();
        for (index, check) in targets.enumerate() {
            let strains = runs.iter().map(|checks| checks[index].strain);
            // Latencies vary by factors. Counts of misses vary by their root, and may be zero.
            let strain = if index < slos {
                let logarithms = strains.map(|strain| libm::log(strain.max(f64::MIN_POSITIVE)));
                libm::exp(above_mean(logarithms.collect(), deviations))
            } else {
                above_mean(strains.map(f64::sqrt).collect(), deviations).powi(2)
            };
            let is_undefined = runs.iter().any(|checks| checks[index].value.is_none());
            let strain = if is_undefined { check.strain } else { strain };
            bounds.push(Check {
                strain,
                met: strain <= 1.0 + 1e-9,
                ..check.clone()
            });
        }
        bounds
    }

    fn scenario(&self) -> Scenario {
        self.kind.with_replicas(self.replicas)
    }

    fn slowed(&self, job: Job) -> Job {
        Job {
            slowdown: self.kind.slowdown,
            give_up: self.gives_up,
            ..job
        }
    }

    /// How the screen differs from the plain run, in words.
    fn screen_setting(&self, screened: &Outcome) -> String {
        let is_slowed =
            self.standard == Standard::WithMargins && self.kind.slowdown != Slowdown::default();
        let longer = screened
            .finished()
            .filter(|run| run.is_lengthened)
            .map(|run| format!("over {} requests", count(run.summary.requests())));
        match (is_slowed, longer) {
            (true, Some(longer)) => format!("with slower steps and {longer}"),
            (true, None) => "with slower steps".to_owned(),
            (false, Some(longer)) => longer,
            (false, None) => "in a steady state".to_owned(),
        }
    }
}

/// The requests a second of a run of [`Trial::backlog_job`]. A policy that sheds load gives none.
pub(super) fn backlog_throughput(outcome: &Outcome) -> Option<f64> {
    let summary = &outcome.finished()?.summary;
    summary
        .request_throughput
        .filter(|_| summary.not_served() == 0)
}

/// Whether a run ended with every check met.
pub(super) fn passes(outcome: &Outcome) -> bool {
    outcome
        .finished()
        .is_some_and(|run| all_met(&run.judgement.checks))
}

/// The worst that each check fares in any of `runs`.
pub(super) fn worst_of(runs: impl IntoIterator<Item = Vec<Check>>) -> Vec<Check> {
    let mut worst = Vec::new();
    for checks in runs {
        keep_worst(&mut worst, checks);
    }
    worst
}

/// The figures of a run that passes. `setting` says in words which run it is.
fn passing(outcome: Outcome, setting: &str) -> Passed {
    match outcome {
        Outcome::Finished(run) if all_met(&run.judgement.checks) => Ok(run),
        Outcome::Finished(run) => Err(Shortfall {
            reason: format!("{setting}, {}", faults(&run.judgement.checks)),
            checks: run.judgement.checks,
        }),
        Outcome::GaveUp(_) => Err(Shortfall {
            reason: format!("{setting}, it misses a target"),
            checks: Vec::new(),
        }),
        Outcome::Refused(reason) => Err(Shortfall {
            reason,
            checks: Vec::new(),
        }),
    }
}

/// The value that is so many standard deviations above the mean of several `values`.
fn above_mean(values: Vec<f64>, deviations: f64) -> f64 {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    mean + deviations * (squares / (count - 1.0)).sqrt()
}
