//! Doing the library's work on other threads, while the calling one watches for Ctrl-C.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dryserve::Error;
use dryserve::commands::{CommandRuntime, Frontend, WriteFiles};
use dryserve::jobs::Cancel;
use dryserve::sim::Observer;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::classes::PolicyClasses;
use crate::exceptions::InputError;

/// How often the calling thread looks for Ctrl-C.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long it then waits for the work to stop. Reading a file is left to end by itself.
const GRACE_TIME: Duration = Duration::from_millis(500);
/// Policies run on the pool's threads, and Python expects a main thread's stack.
const STACK_BYTES: usize = 16 << 20;

/// The state of one call from Python.
pub struct Supervisor {
    pub classes: Arc<PolicyClasses>,
    pub cancel: Cancel,
    /// What the command line would have written to standard error.
    messages: Mutex<Vec<String>>,
    /// Held while files are put in place.
    writing: Mutex<()>,
    /// Python's id of the thread that does the work, or 0.
    worker_thread: AtomicU64,
}

impl Supervisor {
    pub fn new(classes: &Arc<PolicyClasses>) -> Arc<Self> {
        Arc::new(Self {
            classes: classes.clone(),
            cancel: Cancel::default(),
            messages: Mutex::default(),
            writing: Mutex::default(),
            worker_thread: AtomicU64::new(0),
        })
    }

    /// A runtime that writes no files, and that Ctrl-C cancels.
    pub fn runtime(&self) -> CommandRuntime<'_> {
        CommandRuntime {
            frontend: self,
            cancel: self.cancel.clone(),
            ..CommandRuntime::new(&*self.classes)
        }
    }

    pub fn messages(&self) -> Vec<String> {
        lock(&self.messages).clone()
    }

    /// Does `work` on `threads` threads without the GIL, while this one watches for signals.
    pub fn supervise<T: Send + 'static>(
        self: &Arc<Self>,
        py: Python<'_>,
        threads: Option<u16>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let supervisor = self.clone();
        let (sender, mut receiver) = channel();
        self.thread_pool(threads)?.spawn(move || {
            // Attaching once keeps a thread state, which each callback would otherwise make anew.
            let outcome = Python::attach(|py| supervisor.work_on_this_thread(py, work));
            // After Ctrl-C nobody is listening.
            sender.send(outcome).ok();
        });
        let mut wait = |time| {
            let receiver = &mut receiver;
            py.detach(move || receiver.recv_timeout(time))
        };
        loop {
            match wait(POLL_INTERVAL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    let message = "dryserve panicked; please report it";
                    return Err(PyRuntimeError::new_err(message));
                }
            }
            if let Err(signal) = py.check_signals() {
                self.interrupt(py)?;
                wait(GRACE_TIME).ok();
                // The interpreter may exit next, so writes that have begun must end first.
                py.detach(|| drop(lock(&self.writing)));
                return Err(signal);
            }
        }
    }

    /// A pool for one call. A lasting one would have no threads in a forked child.
    fn thread_pool(&self, threads: Option<u16>) -> PyResult<rayon::ThreadPool> {
        let threads = match threads {
            // Rayon takes 0 for all cores.
            _ if self.classes.is_empty() => threads.unwrap_or(0),
            None | Some(1) => 1,
            Some(_) => {
                return Err(InputError::new_err(
                    "a Python policy runs on one thread; leave out `jobs`, or use Ray",
                ));
            }
        };
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads.into())
            .stack_size(STACK_BYTES)
            .panic_handler(drop)
            .build()
            .map_err(|error| {
                InputError::new_err(format!("cannot start its threads ({error}); lower `jobs`"))
            })
    }

    fn work_on_this_thread<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let thread_id = py.import("_thread")?.call_method0("get_ident")?.extract()?;
        self.worker_thread.store(thread_id, Ordering::Relaxed);
        let outcome = py.detach(|| work(self));
        self.worker_thread.store(0, Ordering::Relaxed);
        self.classes.pending.conclude(py, outcome)
    }

    fn interrupt(&self, py: Python<'_>) -> PyResult<()> {
        self.classes.pending.interrupt();
        self.cancel.cancel();
        // The worker may be in Python code that never returns.
        let thread_id = self.worker_thread.load(Ordering::Relaxed);
        let errors = py.import("dryserve._errors")?;
        errors.call_method1("interrupt", (thread_id,))?;
        Ok(())
    }
}

impl Frontend for Supervisor {
    fn say(&self, message: &str) {
        lock(&self.messages).push(message.to_owned());
    }

    fn uninterrupted(&self, write: WriteFiles<'_>) -> Result<(), Error> {
        let _writing = lock(&self.writing);
        if self.cancel.wants_to_stop() {
            return Err(Error::Cancelled);
        }
        write()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
