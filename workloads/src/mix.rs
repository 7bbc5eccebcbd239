//! The whole workload: one load, or several classes of requests together.

use dryserve_sim::random::{mix, stream};
use dryserve_sim::{Class, Nanos, Workload};
use rand::RngCore;

use crate::error::require;
use crate::limits::MAX_CLASSES;
use crate::load::LoadSource;
use crate::{BuiltWorkload, Error, TracePart, WorkloadOptions, edit, pattern};

/// The loads of a mix.
struct MixSources {
    /// What the flags describe, if any class takes a share of it.
    common: Option<LoadSource>,
    /// For each class, its own load if it has one.
    own: Vec<Option<LoadSource>>,
}

/// A class that has no load of its own, and takes a part of the common one.
struct ClassShare {
    class: u16,
    weight: f64,
}

impl WorkloadOptions {
    /// Reads or generates the requests. The same options and seed give the same workload.
    pub fn build(&self, seed: u64) -> Result<BuiltWorkload, Error> {
        self.check()?;
        if self.class.is_empty() {
            LoadSource::read(self, seed)?.build()
        } else {
            self.build_mix(seed)
        }
    }

    fn build_mix(&self, seed: u64) -> Result<BuiltWorkload, Error> {
        let classes = self.classes()?;
        let mut sources = self.read_sources(seed)?;
        Self::share_period(&mut sources)?;
        let mut whole = match sources.common {
            Some(source) => source.build()?,
            None => BuiltWorkload::default(),
        };
        let shares = self.shares();
        draw_classes(&mut whole.workload, &shares, seed);
        whole.is_random |= shares.len() > 1;
        if let [only] = &shares[..]
            && let spec = &self.class[usize::from(only.class)]
            && spec.share.is_some()
        {
            whole.notes.push(format!(
                "class `{}`: its share has no effect, since no other class shares its load",
                spec.class.name
            ));
        }
        let mut sessions = edit::session_count(&whole.workload);
        for (index, (spec, source)) in self.class.iter().zip(sources.own).enumerate() {
            let name = &spec.class.name;
            whole
                .settings
                .push((format!("class {name}"), spec.to_string()));
            let Some(source) = source else { continue };
            let mut part = source.build().map_err(|error| in_class(name, error))?;
            require!(
                self.max_concurrency.is_some() || part.workload.max_concurrency.is_none(),
                "class `{name}` was recorded in a closed loop: give the mix a --max-concurrency"
            );
            for request in &mut part.workload.requests {
                request.class = index as u16;
            }
            edit::reserve(&mut whole.workload, part.workload.requests.len())
                .map_err(Error::Options)?;
            edit::append(
                &mut whole.workload,
                &part.workload,
                Nanos::ZERO,
                &mut sessions,
            );
            add_class_facts(&mut whole, name, part);
        }
        edit::sort(&mut whole.workload);
        whole.workload.classes = classes;
        whole.workload.max_concurrency = self.max_concurrency.or(whole.workload.max_concurrency);
        Ok(whole)
    }

    /// The classes, with tenants numbered as they appear. By default each is its own tenant.
    fn classes(&self) -> Result<Vec<Class>, Error> {
        require!(
            self.class.len() <= MAX_CLASSES,
            "a mix may have at most {MAX_CLASSES} classes"
        );
        let mut tenants = Vec::new();
        let mut classes: Vec<Class> = Vec::new();
        for spec in &self.class {
            let name = &spec.class.name;
            require!(
                classes.iter().all(|c| c.name != *name),
                "two classes are named `{name}`"
            );
            let tenant = spec.tenant.as_ref().unwrap_or(name);
            let number = match tenants.iter().position(|&known| known == tenant) {
                Some(number) => number,
                None => {
                    tenants.push(tenant);
                    tenants.len() - 1
                }
            };
            let timeout = spec
                .class
                .timeout
                .or(self.client_timeout.map(Nanos::from_secs));
            classes.push(Class {
                tenant: number as u16,
                timeout,
                ..spec.class.clone()
            });
        }
        Ok(classes)
    }

    fn shares(&self) -> Vec<ClassShare> {
        let mut shares = Vec::new();
        for (index, spec) in self.class.iter().enumerate() {
            if spec.load.is_none() {
                shares.push(ClassShare {
                    class: index as u16,
                    weight: spec.share.unwrap_or(1.0),
                });
            }
        }
        shares
    }

    fn read_sources(&self, seed: u64) -> Result<MixSources, Error> {
        let mut sources = MixSources {
            common: None,
            own: Vec::new(),
        };
        if self.shares().is_empty() {
            let unused = self
                .source_flags()
                .into_iter()
                .find(|flag| flag != "--max-concurrency");
            require!(
                unused.is_none(),
                "every class has a load of its own, so {} applies to none: move it into a --class",
                unused.unwrap_or_default()
            );
            if let Some(flag) = self.replaced_flag() {
                let cure =
                    format!("every class replaces {flag} with a key of its own: leave it out");
                return Err(Error::Options(cure));
            }
        } else {
            let common = Self {
                rate_scale: self.rate_scale_for(self),
                ..self.clone()
            };
            sources.common = Some(LoadSource::read(&common, seed)?);
        }
        for spec in &self.class {
            let Some(options) = &spec.load else {
                sources.own.push(None);
                continue;
            };
            let name = &spec.class.name;
            let options = self.with_mix_flags(options);
            let seed = stream(seed, &format!("class {name}")).next_u64();
            let source = options
                .check()
                .and_then(|()| LoadSource::read(&options, seed));
            sources
                .own
                .push(Some(source.map_err(|error| in_class(name, error))?));
        }
        Ok(sources)
    }

    /// A flag that was given for the whole mix, and that the load of every class replaces.
    fn replaced_flag(&self) -> Option<&'static str> {
        let all = |replaces: fn(&Self) -> bool| {
            self.class
                .iter()
                .all(|spec| spec.load.as_deref().is_some_and(replaces))
        };
        let has_length =
            all(|own| own.num_prompts.is_some() || own.repeat.is_some() || own.duration.is_some());
        let has_limit = all(|own| own.max_tokens.is_some() || own.ignore_eos);
        let has_pattern = all(|own| !own.rate_pattern.is_empty());
        if self.duration.is_some() && has_length {
            Some("--duration")
        } else if self.max_tokens.is_some() && has_limit {
            Some("--max-tokens")
        } else if self.ignore_eos && has_limit {
            Some("--ignore-eos")
        } else if !self.rate_pattern.is_empty() && has_pattern {
            Some("--rate-pattern")
        } else {
            None
        }
    }

    /// Makes patterns with no period span the longest load, so that the classes peak together.
    fn share_period(sources: &mut MixSources) -> Result<(), Error> {
        let mut all: Vec<&mut LoadSource> = sources
            .common
            .iter_mut()
            .chain(sources.own.iter_mut().flatten())
            .collect();
        let needs_period = |source: &&mut LoadSource| {
            !source.options.rate_pattern.is_empty() && source.options.rate_period.is_none()
        };
        if all.len() < 2 || !all.iter().any(needs_period) {
            return Ok(());
        }
        let mut longest_s: f64 = 0.0;
        for source in &all {
            longest_s = longest_s.max(source.span_s()?);
        }
        for source in &mut all {
            pattern::fit_period(&mut source.options, longest_s);
        }
        Ok(())
    }

    /// A class's own load, with the flags that apply to the whole mix.
    fn with_mix_flags(&self, own: &Self) -> Self {
        let mut own = own.clone();
        if own.num_prompts.is_none() && own.repeat.is_none() {
            own.duration = own.duration.or(self.duration);
        }
        if own.max_tokens.is_none() && !own.ignore_eos {
            own.max_tokens = self.max_tokens;
            own.ignore_eos = self.ignore_eos;
        }
        if own.rate_pattern.is_empty() {
            own.rate_pattern = self.rate_pattern.clone();
        }
        own.rate_period = own.rate_period.or(self.rate_period);
        if own.trace.is_some()
            && let Some(outer) = self.trace_part
        {
            own.trace_part = Some(own.trace_part.unwrap_or(TracePart::WHOLE).narrowed(outer));
        }
        if let Some(scale) = self.rate_scale_for(&own) {
            own.rate_scale = Some(own.rate_scale.unwrap_or(1.0) * scale);
        }
        own.max_concurrency = self.max_concurrency;
        own
    }

    /// The mix's `--rate-scale`, unless `load` is a batch that is sent at once beside a load that
    /// has a rate to scale.
    fn rate_scale_for(&self, load: &Self) -> Option<f64> {
        let has_rate = |load: &Self| {
            let is_demo = load.source_flags().is_empty();
            let has_own_times = load.trace.is_some() || load.is_ramp() || is_demo;
            load.request_rate.map_or(has_own_times, f64::is_finite)
        };
        let mut loads = self
            .class
            .iter()
            .map(|spec| spec.load.as_deref().unwrap_or(self));
        self.rate_scale
            .filter(|_| has_rate(load) || !loads.any(has_rate))
    }
}

/// Adds to `whole` all that is known of the load of class `name`, but for its requests.
fn add_class_facts(whole: &mut BuiltWorkload, name: &str, part: BuiltWorkload) {
    whole.is_random |= part.is_random;
    whole.replays_trace |= part.replays_trace;
    whole.assumed_max_tokens = whole.assumed_max_tokens.max(part.assumed_max_tokens);
    if let Some(windows) = part.trace_windows {
        whole.trace_windows = Some(windows.min(whole.trace_windows.unwrap_or(u32::MAX)));
    }
    for note in part.notes {
        whole.notes.push(format!("class `{name}`: {note}"));
    }
    for (key, value) in part.settings {
        whole.settings.push((format!("{name}.{key}"), value));
    }
}

/// Says which class an error in the options is about.
fn in_class(name: &str, error: Error) -> Error {
    match error {
        Error::Options(message) => Error::Options(format!("class `{name}`: {message}")),
        other => other,
    }
}

/// Draws each request's class in proportion to `shares`. A session stays in one class.
fn draw_classes(workload: &mut Workload, shares: &[ClassShare], seed: u64) {
    let total: f64 = shares.iter().map(|share| share.weight).sum();
    let mut rng = stream(seed, "classes");
    let salt = rng.next_u64();
    for request in &mut workload.requests {
        let bits = match request.session {
            0 => rng.next_u64(),
            session => mix(salt, session.into()),
        };
        let mut left = bits as f64 / u64::MAX as f64 * total;
        request.class = shares[0].class;
        for share in shares {
            left -= share.weight;
            if left < 0.0 {
                request.class = share.class;
                break;
            }
        }
    }
}
