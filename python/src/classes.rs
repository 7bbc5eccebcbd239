//! The policies of one call: the built-in ones, and the Python classes that it names.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dryserve::commands::{Plugin, PolicySource};
use dryserve::policies::PolicyDef;
use dryserve::{Error, Registry};
use pyo3::prelude::*;

use crate::exceptions::{InputError, PendingException};
use crate::hosted::{ClassDefinition, HostedClass};

pub struct PolicyClasses {
    /// `dryserve._classes.Classes.load`. A worker of a cluster has none, and imports nothing.
    loader: Option<Py<PyAny>>,
    classes: Mutex<Vec<RegisteredClass>>,
    pub pending: Arc<PendingException>,
}

#[derive(Clone)]
struct RegisteredClass {
    class: HostedClass,
    entry: PolicyDef,
}

impl PolicyClasses {
    pub fn new(definitions: Vec<ClassDefinition>, loader: Option<Py<PyAny>>) -> Arc<Self> {
        let classes = Self {
            loader,
            classes: Mutex::default(),
            pending: Arc::default(),
        };
        for definition in definitions {
            classes.register(definition);
        }
        Arc::new(classes)
    }

    pub fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    fn register(&self, definition: ClassDefinition) {
        if self.plugin(&definition.name).is_some() {
            return;
        }
        let class = HostedClass::new(definition, &self.pending);
        let entry = class.registry_entry();
        self.lock().push(RegisteredClass { class, entry });
    }

    fn lock(&self) -> MutexGuard<'_, Vec<RegisteredClass>> {
        self.classes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PolicySource for PolicyClasses {
    fn registry(&self) -> Registry {
        let classes = self.lock().clone();
        let mut registry = Registry::default();
        for registered in &classes {
            registry = registry.with(registered.entry);
        }
        let pending = self.pending.clone();
        registry.configured_by(move |policy, setup| {
            // A check sets a policy up for every case, so this is what ends it.
            setup.require(!pending.is_interrupted(), "it was interrupted")?;
            match classes.iter().find(|own| own.entry.name == policy.name) {
                Some(registered) => registered.class.configure(policy, setup),
                None => (policy.configure)(setup),
            }
        })
    }

    fn import(&self, import_path: &str) -> Result<String, Error> {
        let Some(loader) = &self.loader else {
            return Registry::default().import(import_path);
        };
        let definition: ClassDefinition = Python::attach(|py| {
            let loaded = loader.bind(py).call1((import_path,));
            loaded.and_then(|loaded| loaded.extract()).map_err(|error| {
                if error.is_instance_of::<InputError>(py) {
                    return Error::Input(error.value(py).to_string());
                }
                self.pending.keep(py, error);
                Error::Input(format!("importing the policy `{import_path}` failed"))
            })
        })?;
        let name = definition.name.clone();
        self.register(definition);
        Ok(name)
    }

    fn plugins(&self) -> Vec<Plugin> {
        let classes = self.lock();
        classes.iter().map(|own| own.class.plugin()).collect()
    }
}
