//! One load: its requests are read or made, cut to length, paced, and given their limits.

use std::path::Path;

use dryserve_sim::{Nanos, Workload};

use crate::arrivals;
use crate::built::BuiltWorkload;
use crate::error::require;
use crate::limits::MAX_SPAN;
use crate::pattern::{self, TimeWarp};
use crate::trace::{self, Trace};
use crate::{Error, WorkloadOptions, edit, part, synthetic};

/// One load before it is shaped: its options and, if they name one, its trace.
#[derive(Clone)]
pub(crate) struct LoadSource {
    /// With the defaults of synthetic load, or with what the trace says of its client.
    pub(crate) options: WorkloadOptions,
    trace: Option<Trace>,
    seed: u64,
}

impl LoadSource {
    /// Reads what `options` describe, leaving classes aside.
    pub(crate) fn read(options: &WorkloadOptions, seed: u64) -> Result<Self, Error> {
        let mut options = WorkloadOptions {
            class: Vec::new(),
            ..options.clone()
        };
        let Some(path) = options.trace.clone() else {
            // In a mix, it is for the classes that have traces.
            options.trace_part = None;
            return Ok(Self {
                options: synthetic::with_defaults(options),
                trace: None,
                seed,
            });
        };
        let mut trace = trace::read(&path, &options)?;
        adopt_client(&path, &mut trace, &mut options)?;
        Ok(Self {
            options,
            trace: Some(trace),
            seed,
        })
    }

    /// How long it sends requests at its mean rate, in seconds.
    pub(crate) fn span_s(&self) -> Result<f64, Error> {
        if let Some(duration) = self.options.duration {
            return Ok(duration);
        }
        let mut flat = self.clone();
        flat.options.rate_pattern.clear();
        flat.options.rate_period = None;
        Ok(edit::last_start(&flat.build()?.workload).as_secs())
    }

    /// Makes its requests, and shapes them as its options say.
    pub(crate) fn build(self) -> Result<BuiltWorkload, Error> {
        let Self {
            mut options,
            trace,
            seed,
        } = self;
        if let Some(duration) = options.duration {
            pattern::fit_period(&mut options, duration);
        }
        let mut built = match trace {
            Some(trace) => replay(trace, &options)?,
            None => synthetic::generate(&options, requested_count(&options, None)?, seed)?,
        };
        built.is_random |= arrivals::pace(&mut built.workload, &options, seed)?;
        built.replays_trace = options.trace.is_some() && !built.is_random;
        pattern::apply(&mut built, &mut options)?;
        require!(
            edit::last_start(&built.workload) <= MAX_SPAN,
            "at this rate the requests take more than ten years: raise the rate or send fewer"
        );
        declare_limits(&mut built, &options);
        built.workload.max_concurrency = options.max_concurrency;
        built.workload.classes[0].timeout = options.client_timeout.map(Nanos::from_secs);
        built.request_rate = options.request_rate;
        built.burstiness = options.burstiness;
        built.settings = [options.settings(), built.settings].concat();
        Ok(built)
    }
}

/// The requests of a trace, cut or repeated.
fn replay(trace: Trace, options: &WorkloadOptions) -> Result<BuiltWorkload, Error> {
    let path = trace.path;
    let Trace {
        mut workload,
        mut notes,
        ..
    } = trace;
    let mut settings = vec![("trace_format".to_owned(), trace.format.to_owned())];
    if let Some(tokens) = trace.block_tokens
        && options.trace_block_size.is_none()
    {
        settings.push(("trace_block_size".to_owned(), tokens.to_string()));
    }
    if options.trace_start.is_some() || options.trace_end.is_some() {
        require!(
            trace.timed,
            "--trace-start and --trace-end need a trace with arrival times"
        );
        workload = window(&workload, options)?;
    }
    if let Some(part) = options.trace_part {
        workload = part.cut_from(&workload)?;
    }
    let trace_windows = Some(part::max_windows(&workload));
    let length = workload.requests.len();
    let count = requested_count(options, Some(&workload))?;
    if count > length && options.repeat.is_none() {
        notes.push(format!(
            "{}: its {length} requests are repeated to make {count}; the copies share no text",
            path.display()
        ));
    }
    let mut assumed_max_tokens = None;
    let sent = &mut workload.requests[..count.min(length)];
    if options.max_tokens.is_none()
        && !options.ignore_eos
        && let Some(limit) = trace::assume_max_tokens(sent)
    {
        assumed_max_tokens = Some(limit.max_tokens);
        settings.push(("max_tokens".to_owned(), limit.max_tokens.to_string()));
        if limit.outliers > 0 {
            notes.push(format!(
                "{}: requests are assumed to declare a max_tokens of {}, the longest output but \
                 for {} far longer; those declare more, and no output is cut",
                path.display(),
                limit.max_tokens,
                limit.outliers
            ));
        }
    }
    let workload = edit::resize(workload, count).map_err(Error::Options)?;
    Ok(BuiltWorkload {
        workload,
        notes,
        settings,
        trace_windows,
        assumed_max_tokens,
        ..BuiltWorkload::default()
    })
}

/// Takes over the load settings that a benchmark recorded, unless flags replace them.
fn adopt_client(
    path: &Path,
    trace: &mut Trace,
    options: &mut WorkloadOptions,
) -> Result<(), Error> {
    let client = trace.client;
    let has_rate = options.request_rate.is_some() || options.is_ramp();
    if client.is_closed_loop() {
        // Its start times show only how fast the recorded server was.
        if !has_rate {
            if options.rate_scale.is_some() || !options.rate_pattern.is_empty() {
                let cure = "it was recorded as a closed loop, which has no rate for --rate-scale \
                            or --rate-pattern to change: give another --max-concurrency instead, \
                            or add a --request-rate";
                return Err(Error::file(path, cure));
            }
            options.request_rate = Some(f64::INFINITY);
        } else if options.request_rate != Some(f64::INFINITY) {
            options.burstiness.get_or_insert(1.0);
            let note = "it was recorded as a closed loop, which the rate that was given replaces";
            trace.notes.push(format!("{}: {note}", path.display()));
            return options.check();
        }
    } else if !trace.timed && !has_rate {
        if let Some(rate) = client.request_rate {
            options.request_rate = Some(rate);
            if options.burstiness.is_none() && rate.is_finite() {
                options.burstiness = client.burstiness;
            }
            trace.notes.push(format!(
                "{}: it has no start times, so arrivals are drawn at its --request-rate of {rate}",
                path.display()
            ));
        } else if options.max_concurrency.is_none() {
            let cure = "found lengths but no arrival times: give --request-rate (`inf` sends all \
                        at once) or --max-concurrency, or name a column with --trace-column \
                        time=NAME";
            return Err(Error::file(path, cure));
        }
    }
    if let Some(recorded) = client.max_concurrency
        && options.max_concurrency.is_none()
    {
        let note = adopt_max_concurrency(recorded, options);
        trace.notes.push(format!("{}: {note}", path.display()));
    }
    options.check()
}

/// Returns a note on the limit that now applies.
fn adopt_max_concurrency(recorded: u32, options: &mut WorkloadOptions) -> String {
    // More traffic comes from more clients. The recorded limit would hold all of it back.
    let growth = options.rate_scale.unwrap_or(1.0).max(1.0);
    let scaled = (f64::from(recorded) * growth).ceil() as u32;
    options.max_concurrency = Some(scaled);
    if scaled == recorded {
        format!("its --max-concurrency of {recorded} applies")
    } else {
        format!("its --max-concurrency of {recorded} grows with --rate-scale, to {scaled}")
    }
}

/// The requests between `--trace-start` and `--trace-end`, the first at time zero.
fn window(workload: &Workload, options: &WorkloadOptions) -> Result<Workload, Error> {
    let before = |seconds| edit::count_before(workload, Nanos::from_secs(seconds));
    let first = options.trace_start.map_or(0, before);
    let end = options.trace_end.map_or(workload.requests.len(), before);
    require!(
        first < end,
        "no request starts between --trace-start and --trace-end: the trace spans 0 to {} s",
        edit::last_start(workload).as_secs()
    );
    let mut part = edit::extract(&workload.requests[first..end], &workload.corpus);
    edit::rewind(&mut part);
    Ok(part)
}

/// How many requests the options ask for, of `trace` if there is one.
fn requested_count(options: &WorkloadOptions, trace: Option<&Workload>) -> Result<usize, Error> {
    let length = trace.map_or(0, |trace| trace.requests.len());
    let Some(duration) = options.duration else {
        let repeated = length.saturating_mul(options.repeat.unwrap_or(1) as usize);
        return Ok(options.num_prompts.map_or(repeated, |count| count as usize));
    };
    let own_s = TimeWarp::new(options).load_time_s(duration);
    let period = trace.map_or(Nanos::ZERO, edit::period);
    let count = match (options.request_rate, trace) {
        (Some(rate), _) if rate.is_finite() => (rate * own_s).round() as usize,
        (None, Some(trace)) if period > Nanos::ZERO && !options.is_ramp() => {
            let own = Nanos::from_secs(own_s);
            let whole = length.saturating_mul((own.0 / period.0) as usize);
            whole.saturating_add(edit::count_before(trace, Nanos(own.0 % period.0)))
        }
        _ => {
            let cure = "--duration needs a steady rate: give a finite --request-rate, or use \
                        --num-prompts";
            return Err(Error::Options(cure.to_owned()));
        }
    };
    require!(
        count > 0,
        "no request arrives within a --duration of {duration} s: lengthen it"
    );
    Ok(count)
}

/// Applies `--max-tokens` or `--ignore-eos`.
fn declare_limits(built: &mut BuiltWorkload, options: &WorkloadOptions) {
    let requests = &mut built.workload.requests;
    if options.ignore_eos || options.max_tokens.is_some() {
        for request in requests.iter_mut() {
            request.max_tokens_is_assumed = false;
        }
    }
    if options.ignore_eos {
        for request in requests {
            request.max_tokens = request.output_len;
        }
    } else if let Some(limit) = options.max_tokens {
        let cut = requests
            .iter()
            .filter(|request| request.output_len > limit)
            .count();
        if cut > 0 {
            built.notes.push(format!(
                "--max-tokens {limit} cuts {cut} of the outputs short"
            ));
        }
        for request in requests {
            request.max_tokens = limit;
            request.output_len = request.output_len.min(limit);
        }
    }
}
