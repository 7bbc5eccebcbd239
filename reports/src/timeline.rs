//! How a run went over time, in a fixed amount of memory.

use dryserve_sim::{Detail, Launch, Nanos, Observer};

use crate::metrics::ratio;

/// The most windows that are kept. When a run outgrows them, neighbours are merged in pairs.
const MAX_WINDOWS: usize = 160;

/// An observer that averages a run over 80 to 160 equal windows, however long it is.
#[derive(Debug, Clone)]
pub struct Timeline {
    windows: Vec<WindowSums>,
    /// A window is `2^shift` nanoseconds wide.
    shift: u32,
    end: Nanos,
    replicas: u32,
}

/// Each gauge, integrated over the nanoseconds of the steps in one window.
#[derive(Debug, Clone, Default)]
struct WindowSums {
    busy: f64,
    prefill: f64,
    waiting: f64,
    running: f64,
    kv_use: f64,
    rank_tokens: Vec<f64>,
}

/// The state of one replica during a step.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Gauges {
    /// Whether any rank computes prefill tokens.
    pub context: bool,
    /// Requests that wait.
    pub waiting: u32,
    /// Requests that are admitted.
    pub running: u32,
    /// The share of the KV cache that requests hold, from 0 to 1.
    pub kv_use: f64,
}

/// A quantity that a [`Timeline`] follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Track {
    /// The ctx-phase ratio, from 0 to 1. It is NaN in a window with no step.
    CtxPhaseRatio,
    /// Requests that wait, summed over replicas.
    Waiting,
    /// Requests that are admitted, summed over replicas.
    Running,
    /// The share of the KV cache that requests hold, averaged over replicas.
    KvUse,
    /// Tokens a second on the data-parallel rank with this number, summed over replicas.
    RankTokens(usize),
}

impl Default for Timeline {
    fn default() -> Self {
        Self {
            windows: Vec::new(),
            shift: 16,
            end: Nanos::ZERO,
            replicas: 0,
        }
    }
}

impl Timeline {
    /// Adds a step that took `duration` until `end`. Steps may come in any order.
    ///
    /// `rank_tokens` gives each rank's tokens, and is ignored unless there are several.
    #[inline]
    pub fn add(
        &mut self,
        replica: u32,
        end: Nanos,
        duration: Nanos,
        gauges: Gauges,
        rank_tokens: impl ExactSizeIterator<Item = u32> + Clone,
    ) {
        if (end.0 >> self.shift) as usize >= self.windows.len() {
            self.grow_to(end);
        }
        self.end = self.end.max(end);
        self.replicas = self.replicas.max(replica + 1);
        let mut from = (end - duration).0;
        while from < end.0 {
            let last_of_window = from | ((1 << self.shift) - 1);
            let until = last_of_window.saturating_add(1).min(end.0);
            // A signed integer is quicker to convert.
            let nanos = (until - from) as i64 as f64;
            let window = &mut self.windows[(from >> self.shift) as usize];
            window.busy += nanos;
            window.prefill += if gauges.context { nanos } else { 0.0 };
            window.waiting += f64::from(gauges.waiting) * nanos;
            window.running += f64::from(gauges.running) * nanos;
            window.kv_use += gauges.kv_use * nanos;
            if rank_tokens.len() > 1 {
                let share = nanos / duration.0 as f64;
                window.add_tokens(rank_tokens.clone().map(|tokens| f64::from(tokens) * share));
            }
            from = until;
        }
    }

    /// Widens and adds windows until one holds `end`.
    #[cold]
    fn grow_to(&mut self, end: Nanos) {
        while end.0 >> self.shift >= MAX_WINDOWS as u64 {
            self.windows = self.windows.chunks(2).map(WindowSums::merged).collect();
            self.shift += 1;
        }
        let needed = (end.0 >> self.shift) as usize + 1;
        self.windows
            .resize(needed.max(self.windows.len()), WindowSums::default());
    }

    /// When the last step ended.
    pub fn end(&self) -> Nanos {
        self.end
    }

    /// The width of a window.
    pub fn window(&self) -> Nanos {
        Nanos(1 << self.shift)
    }

    /// The data-parallel ranks of a replica, if there are several, and otherwise 0.
    pub fn ranks(&self) -> usize {
        self.windows
            .iter()
            .map(|window| window.rank_tokens.len())
            .max()
            .unwrap_or(0)
    }

    /// The middle of each window in seconds, and the time average of `track` in it.
    pub fn points(&self, track: Track) -> Vec<(f64, f64)> {
        let mut points = Vec::new();
        for (index, window) in self.windows.iter().enumerate() {
            let start = self.window() * index as u64;
            let span = self.window().min(self.end - start);
            let span_ns = span.0 as f64;
            let average = match track {
                Track::CtxPhaseRatio => ratio(window.prefill, window.busy),
                Track::Waiting => ratio(window.waiting, span_ns),
                Track::Running => ratio(window.running, span_ns),
                Track::KvUse => ratio(window.kv_use, span_ns * f64::from(self.replicas)),
                Track::RankTokens(rank) => {
                    let tokens = window.rank_tokens.get(rank).copied().unwrap_or(0.0);
                    ratio(tokens, span.as_secs())
                }
            };
            let middle_s = start.as_secs() + span.as_secs() / 2.0;
            points.push((middle_s, average.unwrap_or(f64::NAN)));
        }
        points
    }
}

impl WindowSums {
    fn merged(parts: &[Self]) -> Self {
        let mut whole = Self::default();
        for part in parts {
            whole.busy += part.busy;
            whole.prefill += part.prefill;
            whole.waiting += part.waiting;
            whole.running += part.running;
            whole.kv_use += part.kv_use;
            whole.add_tokens(part.rank_tokens.iter().copied());
        }
        whole
    }

    fn add_tokens(&mut self, tokens: impl ExactSizeIterator<Item = f64>) {
        if self.rank_tokens.len() < tokens.len() {
            self.rank_tokens.resize(tokens.len(), 0.0);
        }
        for (sum, tokens) in self.rank_tokens.iter_mut().zip(tokens) {
            *sum += tokens;
        }
    }
}

impl Gauges {
    /// The state that `launch` leaves its replica in.
    #[inline]
    pub fn of(launch: &Launch<'_>) -> Self {
        let mut waiting = 0;
        let mut running = 0;
        let mut free = 0;
        let mut total = 0;
        for load in launch.outputs.iter().map(|output| output.load) {
            waiting += load.waiting;
            running += load.running;
            free += i64::from(load.free_pages);
            total += i64::from(load.total_pages);
        }
        let kv_use = (total - free) as f64 / total.max(1) as f64;
        Self {
            context: launch.has_context(),
            waiting,
            running,
            kv_use,
        }
    }
}

impl Observer for Timeline {
    fn detail(&self) -> Detail {
        Detail::Loads
    }

    #[inline]
    fn on_schedule(&mut self, launch: &Launch<'_>) {
        if launch.duration > Nanos::ZERO {
            let tokens = launch
                .outputs
                .iter()
                .map(|output| output.total_num_scheduled_tokens);
            self.add(
                launch.replica,
                launch.end,
                launch.duration,
                Gauges::of(launch),
                tokens,
            );
        }
    }
}
