//! The [`Scheduler`] that runs a [`Policy`] on each rank.

use std::collections::VecDeque;

use super::rank::{Rank, Roster};
use super::step::Rules;
use super::{
    Coordinator, FewestRequests, Policy, Proposal, RankLoad, Routing, Sequence, Status, Step,
};
use crate::fast_forward::FastForwardScheduler;
use crate::fast_forward::group::Cruise;
use crate::kv::{BlockCache, HostTier, KvCache};
use crate::scheduler::Fate;
use crate::{
    CatchUp, EngineFacts, Load, Nanos, NewRequest, Offloading, PagesAside, Pass, Path, Rejection,
    Sampler, Scheduler, SchedulerOutput, Slot,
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
    fates: Vec<Fate>,
    rules: Rules,
    page_size: u32,
    offloading: Offloading,
    row_buckets: Vec<u32>,
    reports_pages: bool,
    arrivals: u32,
    passes: u32,
    assigned: Vec<(Slot, usize)>,
    proposals: Vec<Proposal>,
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
                cruise: Cruise::new(facts),
                finished: Vec::new(),
                roster: Roster::default(),
            })
            .collect();
        Self {
            loads: vec![RankLoad::default(); ranks.len()],
            ranks,
            coordinator,
            queue: VecDeque::new(),
            sequences: Vec::new(),
            paths: Vec::new(),
            fates: Vec::new(),
            rules: Rules::new(facts),
            page_size: facts.page_size,
            offloading: facts.offloading(),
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
        Self {
            row_buckets,
            ..self
        }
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
            if let Some(cache) = rank.cache.fast_forward() {
                cache.note_private(slot, self.fates[slot.index()].shared_tokens);
            }
            rank.cruise.add(slot, self.fates[slot.index()]);
            rank.policy.add(sequence);
            rank.roster
                .add(slot, self.loads[index].requests, &self.sequences);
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
        let Rank {
            policy,
            cache,
            host,
            cruise,
            ..
        } = &mut self.ranks[index];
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

    #[inline]
    fn load(&self, index: usize) -> Load {
        let (cache, load) = (&self.ranks[index].cache, self.loads[index]);
        let unassigned = if index == 0 {
            self.queue.len() as u32
        } else {
            0
        };
        Load {
            running: load.running,
            waiting: load.requests - load.running + unassigned,
            free_pages: cache.free_pages(),
            total_pages: cache.total_pages(),
            pages_aside: cache
                .pages_aside()
                .saturating_sub(self.ranks[index].cruise.pages()),
        }
    }

    /// Fills in what follows from a rank's batch.
    fn describe(&mut self, index: usize, output: &mut SchedulerOutput) {
        output.load = self.load(index);
        let (rank, load) = (&mut self.ranks[index], output.load);
        if !rank.finished.is_empty() {
            output.finished_req_ids.append(&mut rank.finished);
        }
        if self.reports_pages {
            rank.cache.describe(output);
            output.suggested_bucket = self
                .row_buckets
                .iter()
                .copied()
                .find(|&rows| rows >= load.running);
            output.async_scheduling = self.rules.overlap;
        }
    }
}

impl<P: Policy<C>, C: KvCache, K: Coordinator> Scheduler for PolicyScheduler<P, C, K> {
    fn ranks(&self) -> usize {
        self.ranks.len()
    }

    fn report_pages(&mut self) {
        self.reports_pages = true;
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.cache.track_pages());
    }

    fn output_room(&self, prompt_len: u32) -> Result<u32, Rejection> {
        self.ranks[0]
            .policy
            .output_room(prompt_len, &self.ranks[0].cache)
    }

    fn cache_room(&self, prompt_len: u32) -> u32 {
        self.ranks[0].cache.output_room(prompt_len).unwrap_or(0)
    }

    fn add(&mut self, request: &NewRequest<'_>) {
        let (index, sequence) = (
            request.slot.index(),
            Sequence::new(request, self.arrivals, self.rules.max_model_len),
        );
        if index >= self.sequences.len() {
            self.sequences.resize(index + 1, sequence);
            self.paths.resize(index + 1, Path::default());
            self.fates.resize(index + 1, request.fate);
        }
        self.sequences[index] = sequence;
        self.paths[index].copy_from(request.path);
        self.fates[index] = request.fate;
        if self.coordinator.queues_by_priority() {
            let is_ahead =
                |slot: &Slot| self.sequences[slot.index()].priority <= request.class.priority;
            self.queue
                .insert(self.queue.partition_point(is_ahead), request.slot);
        } else {
            self.queue.push_back(request.slot);
        }
        self.arrivals += 1;
    }

    fn abort(&mut self, slot: Slot) {
        let sequence = &mut self.sequences[slot.index()];
        if let Some(index) = sequence.rank.map(usize::from) {
            return self.ranks[index].end(sequence, &self.paths, &mut self.loads[index]);
        }
        self.ranks[0].finished.push(sequence.id);
        self.queue
            .iter()
            .position(|&queued| queued == slot)
            .and_then(|at| self.queue.remove(at));
        sequence.reset(Status::Finished);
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
            step.cruise.land_due(step.sequences, step.cache);
            let proposal = policy.propose(&mut step);
            self.proposals.push(proposal);
        }
        let active = self.loads.iter().any(|load| load.requests > 0);
        let context_allowed = !active || self.coordinator.gate(&self.proposals);
        for (index, output) in outputs.iter_mut().enumerate() {
            let (policy, mut step) = self.step(index, pass, output, context_allowed);
            policy.schedule(&mut step);
            step.pin_offloads();
            step.cruise.end_pass(step.sequences, step.cache);
            if !step.cruise.credits.is_empty() {
                step.pass.credits.append(&mut step.cruise.credits);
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
        let ranks = self.ranks.iter_mut().zip(&mut self.loads);
        for (number, ((rank, load), output)) in (0..).zip(ranks.zip(outputs)) {
            sampler.set_rank(number);
            rank.cruise.sample(output.grouped.requests, sampler);
            while let Some(entry) = rank.cruise.landed.pop() {
                rank.update(
                    &[entry],
                    (&mut self.sequences, &self.paths),
                    load,
                    self.rules,
                    sampler,
                );
            }
            rank.update(
                &output.scheduled,
                (&mut self.sequences, &self.paths),
                load,
                self.rules,
                sampler,
            );
            if output.dummy {
                rank.cache.release_dummy();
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
        let tier = HostTier::new(tokens, self.page_size, self.offloading);
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.host = Some(tier.clone()));
        self.ranks[0].cache.total_pages() > 0
    }

    fn set_aside(&mut self, tokens: u32, whole: bool) -> Option<PagesAside> {
        let (
            rank,
            Rank {
                policy,
                cache,
                cruise,
                roster,
                ..
            },
        ) = (0..)
            .zip(&mut self.ranks)
            .max_by_key(|(_, rank)| rank.cache.free_pages())?;
        let mut running = roster.running(&self.sequences);
        // The tables of cruising requests do not show what they have had of the promise.
        let promised = policy
            .promised_pages(&mut running, cache)
            .saturating_sub(cruise.pages());
        let free = cache.free_pages().saturating_sub(promised);
        let pages = Some(cache.pages_for(tokens))
            .filter(|&pages| !whole || pages <= free)?
            .min(free);
        cache.set_aside(pages);
        Some(PagesAside { rank, pages })
    }

    fn give_back(&mut self, aside: PagesAside) {
        self.ranks[aside.rank as usize].cache.give_back(aside.pages);
    }

    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardScheduler> {
        Some(self)
    }
}

impl<P: Policy<C>, C: KvCache, K: Coordinator> FastForwardScheduler for PolicyScheduler<P, C, K> {
    fn allow_grouping(&mut self) {
        for rank in &mut self.ranks {
            let opt_in = rank.policy.fast_forward().unwrap_or_default();
            let can_defer = rank
                .cache
                .fast_forward()
                .is_some_and(|cache| cache.can_defer_growth());
            if opt_in.groups_decodes && can_defer && !rank.pins() {
                rank.cruise.allow();
            }
        }
    }

    fn ungroup(&mut self, slot: Slot) -> Option<CatchUp> {
        let Rank { cruise, cache, .. } =
            &mut self.ranks[usize::from(self.sequences[slot.index()].rank?)];
        cruise.land(slot, &mut self.sequences, cache);
        cruise.credits.pop()
    }

    fn repeats(&mut self, outputs: &[SchedulerOutput]) -> u32 {
        // A request that has ended may leave a place for one that has no rank yet.
        let any_ended = || self.ranks.iter().any(|rank| !rank.finished.is_empty());
        if self.rules.drafts > 0 || (!self.queue.is_empty() && any_ended()) {
            return 0;
        }
        let ranks = self.ranks.iter_mut().zip(&self.loads).zip(outputs);
        let repeats =
            ranks.map(|((rank, &load), output)| rank.repeats(output, load, &self.sequences));
        repeats.fold(
            self.coordinator
                .fast_forward()
                .map_or(0, |coordinator| coordinator.repeats()),
            u32::min,
        )
    }

    fn skip(&mut self, outputs: &mut [SchedulerOutput], passes: u32) {
        if let Some(coordinator) = self.coordinator.fast_forward() {
            coordinator.skip(passes);
        }
        for (index, output) in outputs.iter_mut().enumerate() {
            self.ranks[index].skip(output, passes, &mut self.sequences);
            output.load = self.load(index);
            if output.dummy {
                self.ranks[index].cache.release_dummy();
            }
        }
    }
}
