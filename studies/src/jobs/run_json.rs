//! What `dryserve run --json` prints, in a form that is cheap to keep.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// A run's JSON object. A sweep keeps up to 100,000 of them, and a tree of values would take several
/// times the memory of the text.
#[derive(Debug, Clone, PartialEq)]
pub struct RunJson {
    text: Box<str>,
    /// The keys that have numbers, which are read far more often than the rest.
    number_keys: Arc<[String]>,
    numbers: Box<[f64]>,
}

impl RunJson {
    pub(crate) fn new(object: &Map<String, Value>) -> Self {
        let mut number_keys = Vec::new();
        let mut numbers = Vec::new();
        for (key, value) in object {
            if let Some(number) = value.as_f64() {
                number_keys.push(key.clone());
                numbers.push(number);
            }
        }
        let text = serde_json::to_string(object).expect("JSON values serialise");
        Self {
            text: text.as_str().into(),
            number_keys: shared(number_keys),
            numbers: numbers.into(),
        }
    }

    /// The whole object. It is parsed at each call.
    pub fn to_map(&self) -> Map<String, Value> {
        serde_json::from_str(&self.text).expect("the text was written from an object")
    }

    /// The value of `key`, if that is a number.
    pub fn number(&self, key: &str) -> Option<f64> {
        let index = self.number_keys.iter().position(|known| known == key)?;
        Some(self.numbers[index])
    }

    /// The keys whose values are numbers, in the object's order.
    pub fn number_keys(&self) -> &[String] {
        &self.number_keys
    }
}

/// The one copy of this list of keys. Runs have only a few different lists.
fn shared(keys: Vec<String>) -> Arc<[String]> {
    static LISTS: Mutex<BTreeSet<Arc<[String]>>> = Mutex::new(BTreeSet::new());
    let mut lists = LISTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = lists.get(keys.as_slice()) {
        return known.clone();
    }
    let list: Arc<[String]> = keys.into();
    lists.insert(list.clone());
    list
}

impl Serialize for RunJson {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_map().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RunJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Map::deserialize(deserializer).map(|object| Self::new(&object))
    }
}
