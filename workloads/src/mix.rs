//! The whole workload: one load, or several classes of requests together.

use dryserve_sim::random::{mix, stream};
use dryserve_sim::{Class, Nanos, Workload};
use rand::RngCore;

use crate::error::require;
use crate::limits::MAX_CLASSES;
use crate::{Built, Error, WorkloadOptions, edit, load};

impl WorkloadOptions {
    /// Reads or generates the requests. The same options and seed give the same workload.
    pub fn build(&self, seed: u64) -> Result<Built, Error> {
        self.check()?;
        if self.class.is_empty() { load::build(self, seed) } else { self.build_mix(seed) }
    }

    fn build_mix(&self, seed: u64) -> Result<Built, Error> {
        let classes = self.classes()?;
        let mut whole = self.build_common_load(seed)?;
        let mut sessions = whole.workload.requests.iter().map(|r| r.session).max().unwrap_or(0);
        for (index, spec) in self.class.iter().enumerate() {
            let name = &spec.class.name;
            whole.settings.push((format!("class {name}"), spec.to_string()));
            let Some(options) = &spec.load else { continue };
            let options = self.handed_down_to(options);
            let seed = stream(seed, &format!("class {name}")).next_u64();
            let part = options.check().and_then(|()| load::build(&options, seed));
            let mut part = part.map_err(|error| match error {
                Error::Options(message) => Error::Options(format!("class `{name}`: {message}")),
                other => other,
            })?;
            require!(
                self.max_concurrency.is_some() || part.workload.max_concurrency.is_none(),
                "class `{name}` was recorded in a closed loop: give the mix a --max-concurrency"
            );
            part.workload.requests.iter_mut().for_each(|request| request.class = index as u16);
            edit::reserve(&mut whole.workload, part.workload.requests.len())
                .map_err(Error::Options)?;
            edit::append(&mut whole.workload, &part.workload, Nanos::ZERO, &mut sessions);
            whole.notes.append(&mut part.notes);
            let settings = part.settings.into_iter();
            whole.settings.extend(settings.map(|(key, value)| (format!("{name}.{key}"), value)));
        }
        edit::sort(&mut whole.workload);
        whole.workload.classes = classes;
        whole.workload.max_concurrency = self.max_concurrency.or(whole.workload.max_concurrency);
        Ok(whole)
    }

    /// The classes, with tenants numbered as they appear. By default each is its own tenant.
    fn classes(&self) -> Result<Vec<Class>, Error> {
        require!(self.class.len() <= MAX_CLASSES, "a mix may have at most {MAX_CLASSES} classes");
        let mut tenants = Vec::new();
        let mut classes: Vec<Class> = Vec::new();
        for spec in &self.class {
            let name = &spec.class.name;
            require!(classes.iter().all(|c| c.name != *name), "two classes are named `{name}`");
            let tenant = spec.tenant.as_ref().unwrap_or(name);
            let number = tenants.iter().position(|&known| known == tenant).unwrap_or(tenants.len());
            if number == tenants.len() {
                tenants.push(tenant);
            }
            let timeout = spec.class.timeout.or(self.client_timeout.map(Nanos::from_secs));
            classes.push(Class { tenant: number as u16, timeout, ..spec.class.clone() });
        }
        Ok(classes)
    }

    /// The load that the flags describe, dealt out to the classes that have none of their own.
    fn build_common_load(&self, seed: u64) -> Result<Built, Error> {
        let sharing = self.class.iter().enumerate().filter(|(_, spec)| spec.load.is_none());
        let shares: Vec<_> =
            sharing.map(|(i, spec)| (i as u16, spec.share.unwrap_or(1.0))).collect();
        if shares.is_empty() {
            let unused = self.source_flags().into_iter().find(|flag| flag != "--max-concurrency");
            require!(
                unused.is_none(),
                "every class has a load of its own, so {} applies to none: move it into a --class",
                unused.unwrap_or_default()
            );
            return Ok(Built::default());
        }
        let mut built = load::build(self, seed)?;
        deal(&mut built.workload, &shares, seed);
        Ok(built)
    }

    /// A class's own load, with the flags that apply to the whole mix.
    fn handed_down_to(&self, own: &Self) -> Self {
        let mut own = own.clone();
        if own.num_prompts.is_none() && own.repeat.is_none() {
            own.duration = own.duration.or(self.duration);
        }
        if own.max_tokens.is_none() && !own.ignore_eos {
            (own.max_tokens, own.ignore_eos) = (self.max_tokens, self.ignore_eos);
        }
        if own.rate_pattern.is_empty() && own.rate_period.is_none() {
            (own.rate_pattern, own.rate_period) = (self.rate_pattern.clone(), self.rate_period);
        }
        own.rate_scale = own.rate_scale.into_iter().chain(self.rate_scale).reduce(|a, b| a * b);
        own.max_concurrency = self.max_concurrency;
        own
    }
}

/// Draws each request's class in proportion to `shares`. A session stays in one class.
fn deal(workload: &mut Workload, shares: &[(u16, f64)], seed: u64) {
    let total: f64 = shares.iter().map(|(_, share)| share).sum();
    let mut rng = stream(seed, "classes");
    let salt = rng.next_u64();
    for request in &mut workload.requests {
        let bits = match request.session {
            0 => rng.next_u64(),
            session => mix(salt, session.into()),
        };
        let mut left = bits as f64 / u64::MAX as f64 * total;
        let drawn = shares.iter().find(|(_, share)| {
            left -= share;
            left < 0.0
        });
        request.class = drawn.unwrap_or(&shares[0]).0;
    }
}
