//! Where the time of a run's steps went.

use std::io::{self, Write};

use dryserve_cost::Breakdown;
use dryserve_formats::write::{Export, Finished};
use dryserve_sim::{Launch, Nanos, Observer};

use crate::Fleet;

/// Sums the cost model's parts of every step, and writes them as CSV.
pub struct TimeBreakdown<'a, W> {
    out: W,
    fleet: &'a Fleet,
    /// Each part's time in steps with context tokens, and in the others.
    parts: [(&'static str, [Nanos; 2]); 9],
}

impl<'a, W> TimeBreakdown<'a, W> {
    /// An observer of a run of `fleet`.
    pub fn new(out: W, fleet: &'a Fleet) -> Self {
        let parts = Breakdown::default()
            .parts()
            .map(|(name, zero)| (name, [zero; 2]));
        Self { out, fleet, parts }
    }
}

impl<W> Observer for TimeBreakdown<'_, W> {
    fn on_schedule(&mut self, launch: &Launch<'_>) {
        if launch.is_empty() {
            return;
        }
        // The prefill pool's replicas are numbered after those that the fleet starts with.
        let in_pool =
            |pool: &&Fleet| launch.replica.wrapping_sub(self.fleet.replicas) < pool.replicas;
        let pool = self
            .fleet
            .prefill
            .as_deref()
            .filter(in_pool)
            .unwrap_or(self.fleet);
        let mut breakdown = pool.step_model().breakdown(launch.shapes);
        // Only the host time that overlap did not hide is part of the step.
        breakdown.host = breakdown.host.min(launch.duration - launch.time.device);
        for ((_, sums), (_, time)) in self.parts.iter_mut().zip(breakdown.parts()) {
            sums[usize::from(!launch.has_context())] += time;
        }
    }
}

impl<W: Write> Export for TimeBreakdown<'_, W> {
    fn finish(mut self: Box<Self>, _: Finished<'_>) -> io::Result<()> {
        let total = self
            .parts
            .iter()
            .flat_map(|(_, sums)| *sums)
            .sum::<Nanos>()
            .max(Nanos(1));
        writeln!(self.out, "part,context_steps_s,decode_steps_s,share")?;
        for (name, [context, decode]) in self.parts {
            let share = (context + decode).as_secs() / total.as_secs();
            writeln!(
                self.out,
                "{name},{:.6},{:.6},{share:.4}",
                context.as_secs(),
                decode.as_secs()
            )?;
        }
        self.out.flush()
    }
}
