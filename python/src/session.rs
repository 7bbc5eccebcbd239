//! One call from Python: its policies, its threads, and what can end it early.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dryserve::jobs::Local;
use dryserve::{Error, Registry};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;

use crate::hosted::{self, Definition};

pyo3::import_exception!(dryserve._errors, InputError);
pyo3::import_exception!(dryserve._errors, ViolationError);

/// How often the calling thread looks for Ctrl-C.
const POLL: Duration = Duration::from_millis(50);
/// How long it then waits for the work to stop. Reading a file is left to end by itself.
const GRACE: Duration = Duration::from_millis(500);
/// Policies run on the pool's threads, and Python expects a main thread's stack.
const STACK_BYTES: usize = 16 << 20;

/// How the words of a fault start if an exception is its cause.
const RAISED: &str = "it cannot go on after";

/// What has gone wrong in Python code that the library called, whose traits have no room for it.
#[derive(Default)]
pub struct Trouble {
    raised: Mutex<Option<PyErr>>,
    interrupted: AtomicBool,
}

impl Trouble {
    /// Keeps an exception for the caller, and returns the words for the fault that ends its run.
    ///
    /// The latest is kept, since a check tries its smallest case last.
    pub fn keep(&self, py: Python<'_>, error: PyErr) -> String {
        self.interrupted
            .fetch_or(!error.is_instance_of::<PyException>(py), Relaxed);
        let words = format!("{RAISED} {error}");
        self.swap(Some(error));
        words
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Relaxed)
    }

    /// Whether a fault with these words is the kept exception. If not, that came from another
    /// case, and is forgotten.
    pub fn settle(&self, words: &str) -> bool {
        let is_exception = words.starts_with(RAISED);
        if !is_exception {
            self.swap(None);
        }
        is_exception
    }

    fn swap(&self, error: Option<PyErr>) -> Option<PyErr> {
        std::mem::replace(
            &mut self.raised.lock().unwrap_or_else(PoisonError::into_inner),
            error,
        )
    }
}

pub struct Session {
    pub registry: Registry,
    pub local: Local,
    pub trouble: Arc<Trouble>,
    pub definitions: Arc<[Definition]>,
    /// Python's name for the thread that does the work, or 0.
    worker: AtomicU64,
}

impl Session {
    pub fn new(definitions: Vec<Definition>) -> PyResult<Arc<Self>> {
        let (trouble, definitions) = (Arc::<Trouble>::default(), Arc::from(definitions));
        let registry = hosted::registry(&definitions, &trouble)?;
        let local = Local::new(&registry);
        Ok(Arc::new(Self {
            registry,
            local,
            trouble,
            definitions,
            worker: AtomicU64::new(0),
        }))
    }

    /// Does `work` on `threads` threads without the GIL, while this one watches for signals.
    pub fn supervise<T: Send + 'static>(
        self: &Arc<Self>,
        py: Python<'_>,
        threads: Option<u16>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let (session, (sender, mut receiver)) = (self.clone(), channel());
        self.pool(threads)?.spawn(move || {
            // Attaching once keeps a thread state, which each callback would otherwise make anew.
            _ = sender.send(Python::attach(|py| session.work(py, work)));
        });
        let mut wait = |time| {
            let receiver = &mut receiver;
            py.detach(move || receiver.recv_timeout(time))
        };
        loop {
            match wait(POLL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err(
                        "dryserve panicked; please report it",
                    ));
                }
            }
            if let Err(signal) = py.check_signals() {
                self.interrupt(py)?;
                _ = wait(GRACE);
                return Err(signal);
            }
        }
    }

    /// A pool for one call. A lasting one would have no threads in a forked child.
    fn pool(&self, threads: Option<u16>) -> PyResult<rayon::ThreadPool> {
        let threads = match threads {
            _ if self.definitions.is_empty() => threads.unwrap_or(0),
            None | Some(1) => 1,
            Some(_) => {
                return Err(InputError::new_err(
                    "a Python policy runs on one thread; leave out `jobs`, or use Ray",
                ));
            }
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.into());
        pool.stack_size(STACK_BYTES)
            .panic_handler(drop)
            .build()
            .map_err(|error| {
                InputError::new_err(format!("cannot start its threads ({error}); lower `jobs`"))
            })
    }

    fn work<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.worker.store(
            py.import("_thread")?.call_method0("get_ident")?.extract()?,
            Relaxed,
        );
        let outcome = py.detach(|| work(self));
        self.worker.store(0, Relaxed);
        match (self.trouble.swap(None), outcome) {
            (Some(raised), Err(context @ (Error::Violation { .. } | Error::Input(_)))) => {
                raised.add_note(py, context.to_string())?;
                Err(raised)
            }
            (Some(raised), _) => Err(raised),
            (None, outcome) => outcome.map_err(exception),
        }
    }

    fn interrupt(&self, py: Python<'_>) -> PyResult<()> {
        self.trouble.interrupted.store(true, Relaxed);
        self.local.canceller().cancel();
        // It may be in Python code that never returns.
        let errors = py.import("dryserve._errors")?;
        errors
            .call_method1("interrupt", (self.worker.load(Relaxed),))
            .map(drop)
    }
}

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::Violation { .. } => ViolationError::new_err(error.to_string()),
        _ => InputError::new_err(error.to_string()),
    }
}
