//! The [`Scheduler`] that runs a [`Policy`] on each rank.

use std::collections::VecDeque;

use super::cruise::Cruise;
use super::step::Rules;
use super::{
    Coordinator, FewestRequests, Policy, Proposal, RankLoad, Routing, Sequence, Status, Step,
};
use crate::kv::{BlockCache, HostTier, KvCache};
use crate::{
    EngineFacts, Load, Nanos, NewRequest, Outcome, PagesAside, Pass, Path, Phase, Rejection,
    RequestId, Sampler, Scheduled, Scheduler, SchedulerOutput, Slot,
};

/// Keeps the progress and pages of a replica's requests, and lets a policy choose the batches.
#[derive(Debug)]
pub struct PolicyScheduler<P, C = BlockCache, K = FewestRequests> {
    ranks: Vec<Rank<P, C>>,
    loads: Vec<RankLoad>,
    coordinator: K,
    /// Requests that have no rank yet.
    queue: VecDeque<Slot>,
    sequences: Vec<Sequence>,
    paths: Vec<Path>,
    /// By slot: the tokens that each request will really end with, for cruising alone.
    ends: Vec<u32>,
    rules: Rules,
    page_size: u32,
    row_buckets: Vec<u32>,
    reports_pages: bool,
    arrivals: u32,
    passes: u32,
    assigned: Vec<(Slot, usize)>,
    proposals: Vec<Proposal>,
}

#[derive(Debug)]
struct Rank<P, C> {
    policy: P,
    cache: C,
    host: Option<HostTier>,
    cruise: Cruise,
    /// Requests that have ended and are not yet in an output.
    finished: Vec<RequestId>,
}

impl<P: Policy<C>, C: KvCache, K: Coordinator> PolicyScheduler<P, C, K> {
    /// A scheduler with one rank for each pair of a policy and its cache. There must be at least one.
    pub fn new(
        facts: &EngineFacts,
        ranks: impl IntoIterator<Item = (P, C)>,
        coordinator: K,
    ) -> Self {
        let ranks: Vec<_> = ranks
            .into_iter()
            .map(|(policy, cache)| Rank {
                policy,
                cache,
                host: None,
                cruise: Cruise::default(),
                finished: Vec::new(),
            })
            .collect();
        let drafts =
            facts.speculation.map_or(0, |speculation| speculation.tokens.min(u8::MAX.into()) as u8);
        Self {
            loads: vec![RankLoad::default(); ranks.len()],
            ranks,
            coordinator,
            queue: VecDeque::new(),
            sequences: Vec::new(),
            paths: Vec::new(),
            ends: Vec::new(),
            rules: Rules { overlap: facts.overlap, max_model_len: facts.max_model_len, drafts },
            page_size: facts.page_size,
            row_buckets: Vec::new(),
            reports_pages: false,
            arrivals: 0,
            passes: 0,
            assigned: Vec::new(),
            proposals: Vec::new(),
        }
    }

    /// Sets the ascending row counts from which `suggested_bucket` is chosen.
    pub fn with_row_buckets(self, row_buckets: Vec<u32>) -> Self {
        Self { row_buckets, ..self }
    }

    fn route(&mut self) {
        let (queue, sequences, loads) = (&mut self.queue, &self.sequences[..], &mut self.loads[..]);
        self.coordinator.route(&mut Routing {
            queue,
            sequences,
            loads,
            assigned: &mut self.assigned,
        });
        for (slot, index) in self.assigned.drain(..) {
            let (sequence, rank) = (&mut self.sequences[slot.index()], &mut self.ranks[index]);
            sequence.rank = Some(index as u16);
            rank.cache.add(slot, &self.paths[slot.index()]);
            rank.cruise.add(slot, self.ends[slot.index()]);
            rank.policy.add(sequence);
        }
    }

    #[inline]
    fn step<'a>(
        &'a mut self,
        index: usize,
        pass: &'a mut Pass,
        output: &'a mut SchedulerOutput,
        context_allowed: bool,
    ) -> (&'a mut P, Step<'a, C>) {
        let Rank { policy, cache, host, cruise, .. } = &mut self.ranks[index];
        let (sequences, load) = (&mut self.sequences[..], &mut self.loads[index]);
        let (rules, number) = (self.rules, self.passes);
        (
            policy,
            Step {
                sequences,
                cache,
                host: host.as_mut(),
                paths: &self.paths,
                cruise,
                load,
                output,
                pass,
                rules,
                number,
                context_allowed,
            },
        )
    }

    /// Fills in what follows from a rank's batch.
    fn describe(&mut self, index: usize, output: &mut SchedulerOutput) {
        let (rank, load) = (&mut self.ranks[index], self.loads[index]);
        if !rank.finished.is_empty() {
            output.finished_req_ids.append(&mut rank.finished);
        }
        output.load = Load {
            running: load.running,
            waiting: load.requests - load.running
                + if index == 0 { self.queue.len() as u32 } else { 0 },
            free_pages: rank.cache.free_pages(),
            total_pages: rank.cache.total_pages(),
            pages_aside: rank.cache.pages_aside(),
        };
        if self.reports_pages {
            rank.cache.describe(output);
            output.suggested_bucket =
                self.row_buckets.iter().copied().find(|&rows| rows >= load.running);
            output.async_scheduling = self.rules.overlap;
        }
    }

    fn end(&mut self, slot: Slot) {
        let sequence = &mut self.sequences[slot.index()];
        let rank = &mut self.ranks[sequence.rank.map_or(0, usize::from)];
        rank.finished.push(sequence.id);
        if let Some(index) = sequence.rank {
            rank.offload(sequence, &self.paths);
            rank.policy.remove(sequence, &mut rank.cache);
            self.loads[usize::from(index)].end(sequence, &mut rank.cache);
        } else {
            self.queue
                .iter()
                .position(|&queued| queued == slot)
                .and_then(|index| self.queue.remove(index));
            sequence.reset(Status::Finished);
        }
    }

    /// Applies a rank's results up to the next request that ends, and returns that one.
    fn apply_until_end(
        &mut self,
        index: usize,
        entries: &mut std::slice::Iter<'_, Scheduled>,
        sampler: &mut Sampler<'_>,
    ) -> Option<(Slot, Outcome)> {
        let (rank, sequences, rules) =
            (&mut self.ranks[index], &mut self.sequences[..], self.rules);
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
                rank.apply(sequence, &decode, Rules { drafts: 0, ..rules }, &self.paths, sampler)
            } else {
                rank.apply(sequence, entry, rules, &self.paths, sampler)
            };
            if let Some(outcome) = outcome {
                return Some((entry.slot, outcome));
            }
        }
        None
    }
}

impl<P: Policy<C>, C: KvCache> Rank<P, C> {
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
        }
        if current {
            let expected = 1 + u32::from(entry.drafts);
            sequence.computed -= expected - sample.tokens;
            if rules.overlap {
                sequence.promised -= expected;
            } else {
                sequence.drafts = rules.drafts;
            }
            if sequence.computed - sequence.in_flight >= sequence.due.publish {
                sequence.due = self.cache.confirm(sequence);
            }
        }
        if sample.ends {
            return Some(if sequence.tokens() == sequence.limit {
                Outcome::Length
            } else {
                Outcome::Stop
            });
        }
        if current && entry.phase != Phase::Decode {
            self.offload(sequence, paths);
            self.policy.prefilled(sequence, &mut self.cache);
        }
        None
    }

    /// Copies what a request has computed to host memory, if there is a tier there.
    fn offload(&mut self, sequence: &Sequence, paths: &[Path]) {
        if let Some(host) = &mut self.host {
            host.store(&paths[sequence.slot.index()], sequence.computed - sequence.in_flight);
        }
    }
}

impl<P: Policy<C>, C: KvCache, K: Coordinator> Scheduler for PolicyScheduler<P, C, K> {
    fn ranks(&self) -> usize {
        self.ranks.len()
    }

    fn report_pages(&mut self) {
        self.reports_pages = true;
        self.ranks.iter_mut().for_each(|rank| rank.cache.track_pages());
    }

    fn output_room(&self, prompt_len: u32) -> Result<u32, Rejection> {
        self.ranks[0].policy.output_room(prompt_len, &self.ranks[0].cache)
    }

    fn add(&mut self, request: &NewRequest<'_>) {
        let (index, sequence) =
            (request.slot.index(), Sequence::new(request, self.arrivals, self.rules.max_model_len));
        if index >= self.sequences.len() {
            self.sequences.resize(index + 1, sequence);
            self.paths.resize(index + 1, Path::default());
            self.ends.resize(index + 1, 0);
        }
        self.sequences[index] = sequence;
        self.paths[index].copy_from(request.path);
        // One whose answer another prompt quotes must publish it as it goes.
        self.ends[index] =
            if request.is_quoted { 0 } else { request.prompt_len + request.output_len };
        self.queue.push_back(request.slot);
        self.arrivals += 1;
    }

    fn abort(&mut self, slot: Slot) {
        self.end(slot);
    }

    fn has_work(&self) -> bool {
        !self.queue.is_empty()
            || self.loads.iter().any(|load| load.requests > 0)
            || self.ranks.iter().any(|rank| !rank.finished.is_empty())
    }

    fn hold_until(&mut self, now: Nanos) -> Nanos {
        self.coordinator.hold_until(now, self.queue.len())
    }

    fn schedule(&mut self, pass: &mut Pass, outputs: &mut [SchedulerOutput]) {
        self.passes = self.passes.wrapping_add(1);
        if !self.queue.is_empty() {
            self.route();
        }
        self.proposals.clear();
        for (index, output) in outputs.iter_mut().enumerate() {
            let (policy, mut step) = self.step(index, pass, output, true);
            let proposal = policy.propose(&mut step);
            self.proposals.push(proposal);
        }
        let active = self.loads.iter().any(|load| load.requests > 0);
        let context_allowed = !active || self.coordinator.gate(&self.proposals);
        for (index, output) in outputs.iter_mut().enumerate() {
            let (policy, mut step) = self.step(index, pass, output, context_allowed);
            policy.schedule(&mut step);
            if step.batch().unlisted.requests == 0 {
                step.land_all();
            }
            let cruise = &mut self.ranks[index].cruise;
            if !cruise.credits.is_empty() {
                pass.credits.append(&mut cruise.credits);
            }
        }
        let any_runs = outputs.iter().any(|output| output.requests() > 0);
        for (index, output) in outputs.iter_mut().enumerate() {
            output.dummy = any_runs && output.requests() == 0;
            if output.dummy {
                self.ranks[index].cache.hold_dummy();
            }
            self.describe(index, output);
        }
    }

    fn update(&mut self, outputs: &[SchedulerOutput], sampler: &mut Sampler<'_>) {
        for (index, output) in outputs.iter().enumerate() {
            sampler.set_rank(index as u32);
            let rank = &mut self.ranks[index];
            sampler.sample_unlisted(output.unlisted.requests - rank.cruise.landed.len() as u32);
            while let Some(entry) = rank.cruise.landed.pop() {
                rank.apply(
                    &mut self.sequences[entry.slot.index()],
                    &entry,
                    self.rules,
                    &self.paths,
                    sampler,
                );
            }
            let mut entries = output.scheduled.iter();
            while let Some((slot, outcome)) = self.apply_until_end(index, &mut entries, sampler) {
                self.end(slot);
                sampler.finish(slot, outcome);
            }
            if output.dummy {
                self.ranks[index].cache.release_dummy();
            }
        }
    }

    fn idle(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.policy.idle());
    }

    fn free_pages(&self, rank: usize) -> u32 {
        self.ranks[rank].cache.free_pages()
    }

    fn add_host_tier(&mut self, tokens: u32) -> bool {
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.host = Some(HostTier::new(tokens, self.page_size)));
        self.ranks[0].cache.total_pages() > 0
    }

    fn set_aside(&mut self, tokens: u32, whole: bool) -> Option<PagesAside> {
        let (rank, Rank { policy, cache, .. }) =
            (0..).zip(&mut self.ranks).max_by_key(|(_, rank)| rank.cache.free_pages())?;
        let mut running = self.sequences.iter().filter(|sequence| {
            sequence.status.is_running() && sequence.rank.map(u32::from) == Some(rank)
        });
        let free = cache.free_pages().saturating_sub(policy.promised_pages(&mut running, cache));
        let pages =
            Some(cache.pages_for(tokens)).filter(|&pages| !whole || pages <= free)?.min(free);
        cache.set_aside(pages);
        Some(PagesAside { rank, pages })
    }

    fn give_back(&mut self, aside: PagesAside) {
        self.ranks[aside.rank as usize].cache.give_back(aside.pages);
    }

    fn allow_unlisted(&mut self) {
        let willing = |rank: &&mut Rank<P, C>| {
            rank.policy.lets_decodes_cruise() && rank.cache.can_defer_growth()
        };
        self.ranks.iter_mut().filter(willing).for_each(|rank| rank.cruise.allow(self.page_size));
    }

    fn take_credit(&mut self, slot: Slot) -> u32 {
        let Rank { cruise, cache, .. } =
            &mut self.ranks[self.sequences[slot.index()].rank.map_or(0, usize::from)];
        if cruise.has(slot) {
            cruise.land(&mut self.sequences, cache, self.rules, |member, _| member == slot);
        }
        cruise.credits.pop().map_or(0, |(_, tokens)| tokens)
    }

    fn repeats(&self, outputs: &[SchedulerOutput]) -> u32 {
        let ranks =
            self.ranks.iter().zip(&self.loads).zip(outputs).map(|((rank, load), output)| {
                // No policy can know when the host tier lengthens a waiting request's hit.
                let hits_may_change = rank.host.is_some() && load.requests > load.running;
                if !rank.finished.is_empty() || self.rules.drafts > 0 || hits_may_change {
                    return 0;
                }
                let fit = rank.cache.decodes_that_fit(output.requests() as u32);
                rank.policy.repeats(&rank.cache).min(fit).min(rank.cruise.ticks_left())
            });
        ranks.fold(self.coordinator.repeats(), u32::min)
    }

    fn skip(&mut self, outputs: &[SchedulerOutput], passes: u32) {
        self.coordinator.skip(passes);

        for (rank, output) in self.ranks.iter_mut().zip(outputs) {
            let mut batch =
                output.scheduled.iter().map(|entry| &self.sequences[entry.slot.index()]);
            rank.policy.skip(passes, &mut batch, &mut rank.cache);
            if output.dummy {
                rank.cache.hold_dummy();
                rank.cache.release_dummy();
            }
            rank.cruise.run(passes, &mut rank.cache);
            output.scheduled.iter().for_each(|entry| {
                self.sequences[entry.slot.index()].repeat(passes, &mut rank.cache)
            });
        }
    }
}
