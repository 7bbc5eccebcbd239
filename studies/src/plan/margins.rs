//! The margins with which a fleet must meet the targets before a plan recommends it.
//!
//! One run that passes proves little: the cost model may be too hopeful, the seed lucky, and the
//! sample too short. So a fleet is tried with its steps slowed by the model's error. The first such
//! run, the *screen*, rules most fleets out. Those that pass it go on to the other runs.

use dryserve_reports::text::{count, number};

use super::layout::SizedFleet;
use super::planner::Planner;
use crate::jobs::{Figures, Job, Outcome};
use crate::sweep::{is_random, reseeded};
use crate::verdict::{Check, all_met, faults, keep_worst};
use crate::{Error, LoadForm, Slowdown};

/// A number of seeds, and how many of their standard deviations above their mean one further run
/// stays with 99.5% confidence. That is Student's t, times the root of 1 + 1 / seeds.
struct SeedRound {
    seeds: u32,
    deviations: f64,
}

/// A fleet with much to spare passes after the first round. One near its limit needs more.
const ROUNDS: [SeedRound; 4] = [
    SeedRound {
        seeds: 4,
        deviations: 6.53,
    },
    SeedRound {
        seeds: 8,
        deviations: 3.71,
    },
    SeedRound {
        seeds: 16,
        deviations: 3.04,
    },
    SeedRound {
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
pub(super) struct FleetTrial<'a> {
    pub planner: &'a Planner<'a>,
    pub fleet: SizedFleet<'a>,
    pub standard: Standard,
    /// Whether a run stops once it cannot pass. Otherwise a shortfall has its figures.
    pub gives_up: bool,
}

/// The figures of a fleet that passes, as `dryserve run` gives them.
pub(super) type Passed = Result<Box<Figures>, Shortfall>;

impl<'a> FleetTrial<'a> {
    pub fn new(planner: &'a Planner<'a>, fleet: SizedFleet<'a>, standard: Standard) -> Self {
        Self {
            planner,
            fleet,
            standard,
            gives_up: true,
        }
    }

    /// The run that rules most fleets out.
    pub fn screen(&self) -> Job {
        let scenario = self.fleet.scenario();
        match self.standard {
            Standard::WithMargins => self.slowed(self.planner.steady_job(&scenario)),
            Standard::Bare => Job {
                give_up: self.gives_up,
                ..Job::new(&scenario)
            },
        }
    }

    /// Runs the screen and then the rest.
    pub fn run(&self) -> Result<Passed, Error> {
        let screened = self.planner.run(vec![self.screen()])?.remove(0);
        self.confirm(screened)
    }

    /// Goes on from the outcome of the screen.
    pub fn confirm(&self, screened: Outcome) -> Result<Passed, Error> {
        let longer = screened.finished().filter(|run| run.is_lengthened);
        let longer = longer.map(|run| format!("over {} requests", count(run.summary.requests())));
        let setting = self.setting(longer.as_deref());
        let screened = match passing(screened, &setting) {
            Ok(figures) => figures,
            Err(shortfall) => return Ok(Err(shortfall)),
        };
        if self.standard == Standard::Bare {
            return Ok(Ok(screened));
        }
        // A sample that the screen lengthened must hold at its own length too.
        let mut forms = vec![self.screen().form];
        if screened.is_lengthened {
            forms.push(LoadForm::Sample);
        }
        if is_random(&self.fleet.scenario(), &self.planner.question.load) {
            for form in forms {
                if let Some(shortfall) = self.try_seeds(form)? {
                    return Ok(Err(shortfall));
                }
            }
        }
        self.last_runs(screened.is_lengthened)
    }

    /// Runs the fleet as `dryserve run` would, under a backlog, and on the sample as it was given
    /// if the screen was `lengthened`.
    fn last_runs(&self, lengthened: bool) -> Result<Passed, Error> {
        let scenario = self.fleet.scenario();
        let mut jobs = vec![Job {
            give_up: self.gives_up,
            ..Job::new(&scenario)
        }];
        if lengthened {
            jobs.push(self.slowed(Job {
                form: LoadForm::Sample,
                ..Job::new(&scenario)
            }));
        }
        jobs.extend(self.backlog_job());
        let mut outcomes = self.planner.run(jobs)?;

        let as_predicted = outcomes.remove(0);
        if lengthened && let Err(shortfall) = passing(outcomes.remove(0), &self.setting(None)) {
            return Ok(Err(shortfall));
        }
        let throughput = outcomes.first().and_then(backlog_throughput);
        if let Some(shortfall) = self.backlog_shortfall(throughput) {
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
        let question = self.planner.question;
        question.sustained_rate?;
        let requests = &question.load.workload.requests;
        let starts = requests.iter().filter(|request| !request.follow_up).count();
        let turns = requests.len() as f64 / starts.max(1) as f64;
        let scenario = question.at_rate(&self.fleet.scenario(), 1.0);
        let ranks = (self.fleet.replicas + self.fleet.layout.prefill_replicas())
            * scenario.deployment.data_parallel_size.unwrap_or(1);
        if MIN_BACKLOG_PER_RANK * turns * f64::from(ranks) > MAX_BACKLOG_REQUESTS {
            return None;
        }
        let per_rank = BACKLOG_PER_RANK.max(MIN_BACKLOG_PER_RANK * turns);
        let wanted = (per_rank * f64::from(ranks)).max(requests.len() as f64);
        let form = LoadForm::Backlog(wanted.min(MAX_BACKLOG_REQUESTS) as u32);
        Some(Job {
            form,
            slowdown: self.fleet.layout.slowdown,
            ..Job::new(&scenario)
        })
    }

    /// What is wrong with the `throughput` of a run of [`backlog_job`](Self::backlog_job), if anything.
    pub fn backlog_shortfall(&self, throughput: Option<f64>) -> Option<Shortfall> {
        let rate = self.planner.question.sustained_rate? * self.fleet.layout.rate_factor;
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
        let scenario = self.fleet.scenario();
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
            for outcome in self.planner.run(jobs.collect())? {
                match passing(outcome, &self.setting(Some("under another seed"))) {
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

    /// Each target's check, with a share of its limit that is so many standard deviations above the mean.
    fn upper_bounds(&self, runs: &[Vec<Check>], deviations: f64) -> Vec<Check> {
        let slos = self.fleet.layout.scenario.slo.len();
        let targets = runs[0].iter().take_while(|check| check.latency().is_some());
        let mut bounds = Vec::new();
        for (index, check) in targets.enumerate() {
            let shares = runs.iter().map(|checks| checks[index].share_of_limit);
            // Latencies vary by factors. Counts of misses vary by their root, and may be zero.
            let share_of_limit = if index < slos {
                let logarithms =
                    shares.map(|share_of_limit| libm::log(share_of_limit.max(f64::MIN_POSITIVE)));
                libm::exp(above_mean(logarithms.collect(), deviations))
            } else {
                above_mean(shares.map(f64::sqrt).collect(), deviations).powi(2)
            };
            let is_undefined = runs.iter().any(|checks| checks[index].value.is_none());
            let share_of_limit = if is_undefined {
                check.share_of_limit
            } else {
                share_of_limit
            };
            bounds.push(Check {
                share_of_limit,
                met: share_of_limit <= 1.0 + 1e-9,
                ..check.clone()
            });
        }
        bounds
    }

    fn slowed(&self, job: Job) -> Job {
        Job {
            slowdown: self.fleet.layout.slowdown,
            give_up: self.gives_up,
            ..job
        }
    }

    /// How a run differs from the plain one, in words: by any slowdown, and by `more`.
    fn setting(&self, more: Option<&str>) -> String {
        let is_slowed = self.standard == Standard::WithMargins
            && self.fleet.layout.slowdown != Slowdown::default();
        match more {
            Some(more) if is_slowed => format!("with slower steps and {more}"),
            Some(more) => more.to_owned(),
            None if is_slowed => "with slower steps".to_owned(),
            None => "at the predicted speed".to_owned(),
        }
    }
}

/// Why a fleet does not pass with every margin, with the figures of the run that shows it.
pub(super) fn shortfall(
    planner: &Planner<'_>,
    fleet: SizedFleet<'_>,
) -> Result<Option<Shortfall>, Error> {
    let trial = FleetTrial {
        gives_up: false,
        ..FleetTrial::new(planner, fleet, Standard::WithMargins)
    };
    Ok(trial.run()?.err())
}

/// The requests a second of a run of [`FleetTrial::backlog_job`]. A policy that sheds load gives none.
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
