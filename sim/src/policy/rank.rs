//! One rank of a [`PolicyScheduler`](super::PolicyScheduler): its results, and the steps that it skips.

use super::step::Rules;
use super::{Policy, RankLoad, Sequence, Status};
use crate::fast_forward::group::Cruise;
use crate::kv::{HostTier, KvCache};
use crate::{
    Offloading, Outcome, Path, Phase, RequestId, Sampler, Scheduled, SchedulerOutput, Slot,
};

#[derive(Debug)]
pub struct Rank<P, C> {
    pub policy: P,
    pub cache: C,
    pub host: Option<HostTier>,
    pub cruise: Cruise,
    /// Requests that have ended and are not yet in an output.
    pub finished: Vec<RequestId>,
    pub roster: Roster,
}

/// The requests that a rank was given, each with its `order`. Ended ones are swept out now and then.
#[derive(Debug, Default)]
pub struct Roster(Vec<(Slot, u32)>);

impl Roster {
    /// Adds a request to a rank that then has so many `open`.
    pub fn add(&mut self, slot: Slot, open: u32, sequences: &[Sequence]) {
        self.0.push((slot, sequences[slot.index()].order));
        if self.0.len() > 2 * open as usize + 64 {
            self.0
                .retain(|entry| Self::find(entry, sequences).is_some());
        }
    }

    /// Those that hold pages.
    pub fn running<'a>(&self, sequences: &'a [Sequence]) -> impl Iterator<Item = &'a Sequence> {
        let open = self
            .0
            .iter()
            .filter_map(|entry| Self::find(entry, sequences));
        open.filter(|sequence| sequence.status.is_running())
    }

    fn find<'a>(&(slot, order): &(Slot, u32), sequences: &'a [Sequence]) -> Option<&'a Sequence> {
        Some(&sequences[slot.index()])
            .filter(|sequence| sequence.order == order && sequence.status != Status::Finished)
    }
}

impl<P: Policy<C>, C: KvCache> Rank<P, C> {
    /// Applies the results of `entries`, and ends the requests that they finish.
    #[inline]
    pub fn update(
        &mut self,
        entries: &[Scheduled],
        (sequences, paths): (&mut [Sequence], &[Path]),
        load: &mut RankLoad,
        rules: Rules,
        sampler: &mut Sampler<'_>,
    ) {
        for entry in entries {
            let sequence = &mut sequences[entry.slot.index()];
            // The same call twice: with the constants spelled out, the usual case compiles to little.
            let outcome = if entry.phase == Phase::Decode
                && rules.drafts == 0
                && entry.epoch == sequence.epoch
            {
                let decode = Scheduled {
                    tokens: 1,
                    drafts: 0,
                    samples: true,
                    phase: Phase::Decode,
                    epoch: sequence.epoch,
                    ..*entry
                };
                self.apply(
                    sequence,
                    &decode,
                    Rules { drafts: 0, ..rules },
                    paths,
                    sampler,
                )
            } else {
                self.apply(sequence, entry, rules, paths, sampler)
            };
            if let Some(outcome) = outcome {
                self.end(sequence, paths, load);
                sampler.finish(entry.slot, outcome);
            }
        }
    }

    /// Ends a request, wherever it is in its life.
    #[inline(never)]
    pub fn end(&mut self, sequence: &mut Sequence, paths: &[Path], load: &mut RankLoad) {
        self.finished.push(sequence.id);
        self.offload(sequence, paths, true);
        self.policy.remove(sequence, &mut self.cache);
        load.end(sequence, &mut self.cache);
    }

    /// Whether it has a tier in host memory that pins pages, and so must see every step.
    #[inline]
    pub fn pins(&self) -> bool {
        self.host.as_ref().is_some_and(HostTier::pins)
    }

    /// How many more passes would repeat `output`.
    #[inline]
    pub fn repeats(
        &mut self,
        output: &SchedulerOutput,
        load: RankLoad,
        sequences: &[Sequence],
    ) -> u32 {
        let Some(cache) = self.cache.fast_forward() else {
            return 0;
        };
        let fit = cache.decodes_that_fit(output.requests() as u32);
        // No policy can know when a waiting request is helped by the host tier or by freed pages.
        let may_be_helped = self.host.is_some() || cache.frees_while_decoding();
        if (may_be_helped && load.requests > load.running) || self.pins() {
            return 0;
        }
        if !self.finished.is_empty() {
            let is_open = |entry: &&Scheduled| sequences[entry.slot.index()].status.is_running();
            let rest =
                output.grouped.requests + output.scheduled.iter().filter(is_open).count() as u32;
            if rest == 0
                || rest < load.requests
                || !self
                    .policy
                    .fast_forward()
                    .unwrap_or_default()
                    .repeats_past_ends
            {
                return 0;
            }
        }
        let cruising = self.cruise.repeats(load.running > output.grouped.requests);
        self.policy.repeats(&self.cache).min(fit).min(cruising)
    }

    /// Moves on by that many repeats, but for the result of the last dummy.
    pub fn skip(&mut self, output: &SchedulerOutput, passes: u32, sequences: &mut [Sequence]) {
        let Self {
            policy,
            cache,
            cruise,
            ..
        } = self;
        cruise.repeat(passes - 1, cache);
        let mut listed = output
            .scheduled
            .iter()
            .map(|entry| &sequences[entry.slot.index()]);
        policy.skip(passes, &mut listed, cache);
        if output.dummy {
            cache.hold_dummy();
        }
        cruise.repeat(1, cache);
        // Pages that are freed on the way join the eviction queue, whose order matters.
        let slots = || output.scheduled.iter().map(|entry| entry.slot.index());
        if cache
            .fast_forward()
            .is_some_and(|cache| cache.frees_while_decoding())
        {
            (0..passes).for_each(|_| slots().for_each(|slot| sequences[slot].repeat(1, cache)));
        } else {
            slots().for_each(|slot| sequences[slot].repeat(passes, cache));
        }
    }

    /// Applies one request's result, and returns how it ended if it did.
    #[inline(always)]
    fn apply(
        &mut self,
        sequence: &mut Sequence,
        entry: &Scheduled,
        rules: Rules,
        paths: &[Path],
        sampler: &mut Sampler<'_>,
    ) -> Option<Outcome> {
        let current = sequence.epoch == entry.epoch;
        if current {
            sequence.in_flight -= entry.tokens;
        } else if sequence.status != Status::Preempted || self.policy.discards_preempted_output() {
            return None;
        }
        if !entry.samples {
            return None;
        }
        let sample = sampler.sample(entry);
        sequence.generated += sample.tokens;
        if entry.phase != Phase::Decode {
            sequence.first_token = sequence.first_token.min(sampler.now());
        } else if current && entry.drafts > 0 {
            sequence.verified = sampler.verified(entry.slot);
        }
        if current {
            let expected = 1 + u32::from(entry.drafts);
            sequence.computed -= expected - sample.tokens;
            if rules.overlap {
                sequence.promised -= expected;
            } else {
                sequence.drafts = rules.drafts;
            }
            sequence.confirm(&mut self.cache);
        }
        if sample.ends {
            return Some(if sequence.tokens() == sequence.limit {
                Outcome::Length
            } else {
                Outcome::Stop
            });
        }
        if current && entry.phase != Phase::Decode {
            self.offload(sequence, paths, false);
            self.policy.prefilled(sequence, &mut self.cache);
        }
        None
    }

    /// Copies what a request has computed to host memory, if there is a tier there.
    fn offload(&mut self, sequence: &Sequence, paths: &[Path], ends: bool) {
        let Some(host) = &mut self.host else { return };
        let path = &paths[sequence.slot.index()];
        let computed = sequence.computed - sequence.in_flight;
        match host.offloading {
            Offloading::Everything => host.store(path, computed),
            Offloading::Prompts => host.store(path, computed.min(sequence.prompt_len)),
            Offloading::Pinned if ends => host.unpin(sequence.slot, path),
            Offloading::Pinned => {}
        }
    }
}
