//! How a command reaches a user at a terminal: messages, a progress bar and Ctrl-C.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dryserve_studies::commands::{Frontend, ProgressFn, WriteFiles};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::output;
use crate::Error;

/// Work that is done sooner shows no bar.
const QUIET_TIME: Duration = Duration::from_millis(500);
const BAR_TEMPLATE: &str = "{wide_bar} {human_pos}/{human_len} {msg}, {eta} left";

pub struct Terminal;

impl Frontend for Terminal {
    fn say(&self, message: &str) {
        output::say(message);
    }

    fn progress(&self, total: u64, unit: &'static str) -> Option<ProgressFn> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(ProgressStyle::with_template(BAR_TEMPLATE).ok()?)
            .with_message(unit)
            .with_finish(ProgressFinish::AndClear);
        Some(Box::new(move |done| {
            if bar.is_hidden() && bar.elapsed() > QUIET_TIME {
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            bar.inc(done);
        }))
    }

    fn uninterrupted(&self, write: WriteFiles<'_>) -> Result<(), Error> {
        // The handlers are installed only now, so until here signals do whatever they did before.
        static GATE: OnceLock<io::Result<SignalGate>> = OnceLock::new();
        let Ok(gate) = GATE.get_or_init(SignalGate::install) else {
            return write();
        };
        gate.close();
        let outcome = write();
        gate.open();
        outcome
    }
}

/// Lets Ctrl-C and `kill` end the process at once while it is open, and holds them while it is closed.
struct SignalGate {
    is_open: Arc<AtomicBool>,
    /// The number of the signal that is held, or 0.
    held: Arc<AtomicUsize>,
}

impl SignalGate {
    fn install() -> io::Result<Self> {
        let gate = Self {
            is_open: Arc::new(AtomicBool::new(true)),
            held: Arc::default(),
        };
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(signal, gate.held.clone(), signal as usize)?;
            signal_hook::flag::register_conditional_default(signal, gate.is_open.clone())?;
        }
        Ok(gate)
    }

    fn close(&self) {
        self.is_open.store(false, Ordering::SeqCst);
    }

    fn open(&self) {
        self.is_open.store(true, Ordering::SeqCst);
        let signal = self.held.load(Ordering::SeqCst);
        if signal != 0 {
            _ = signal_hook::low_level::emulate_default_handler(signal as i32);
        }
    }
}
