//! A file of JSON objects, whose values are parsed only when they are asked for.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;

use crate::read::error::{ReadError, plausible};

const LARGEST_FILE_GIB: u64 = 2;
const MAX_KEYS: usize = 10_000;

/// A JSON object whose values are parsed only when they are asked for.
#[derive(Default)]
pub(super) struct LazyObject(BTreeMap<String, Box<RawValue>>);

impl<'de> Deserialize<'de> for LazyObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for LazyObject {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "an object of at most {MAX_KEYS} keys")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
            if self.0.len() > MAX_KEYS {
                return Err(serde::de::Error::invalid_length(self.0.len(), &self));
            }
        }
        Ok(self)
    }
}

impl LazyObject {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The value of `key`, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(raw) = self.0.get(key) else {
            return Ok(None);
        };
        serde_json::from_str(raw.get()).map_err(|error| {
            // The position would count from the start of the value.
            let cause = error.to_string();
            let without_position = cause
                .rsplit_once(" at line ")
                .map_or(&*cause, |(cause, _)| cause);
            format!("`{key}`: {without_position}")
        })
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        self.get(key)?
            .ok_or_else(|| format!("`{key}` is missing; is this a benchmark's result?"))
    }

    /// The measurement under `key`.
    pub fn figure(&self, key: &str) -> Result<Option<f64>, String> {
        self.get(key)?
            .map(|value| plausible(key, value))
            .transpose()
    }
}

/// Calls `visit` with each object of a file that has one, several in a row, or lists of them.
pub(super) fn for_each_object(
    input: impl BufRead,
    visit: impl FnMut(&LazyObject) -> Result<(), String>,
) -> Result<(), ReadError> {
    let mut input = BufReader::new(input.take(LARGEST_FILE_GIB << 30));
    let is_list = input.fill_buf()?.trim_ascii_start().starts_with(b"[");
    let visited = visit_all(&mut input, is_list, visit);
    if input.get_ref().limit() == 0 {
        return Err(ReadError::File(format!(
            "a result file may have {LARGEST_FILE_GIB} GiB"
        )));
    }
    visited.map_err(ReadError::File)
}

fn visit_all(
    input: impl Read,
    is_list: bool,
    mut visit: impl FnMut(&LazyObject) -> Result<(), String>,
) -> Result<(), String> {
    let mut number = 0;
    let mut visit_next = |object: LazyObject| {
        number += 1;
        match visit(&object) {
            Err(cause) if number > 1 => Err(format!("record {number}: {cause}")),
            result => result,
        }
    };
    let json = serde_json::Deserializer::from_reader(input);
    if is_list {
        for list in json.into_iter::<Vec<LazyObject>>() {
            for object in list.map_err(not_json)? {
                visit_next(object)?;
            }
        }
    } else {
        for object in json.into_iter() {
            visit_next(object.map_err(not_json)?)?;
        }
    }
    Ok(())
}

fn not_json(error: serde_json::Error) -> String {
    match error.classify() {
        Category::Io => std::io::Error::from(error).to_string(),
        Category::Eof => format!("{error}; is the file cut short?"),
        Category::Data => format!("it is not a benchmark's result: {error}"),
        Category::Syntax => format!(
            "it is not valid JSON: {error}. JSON has no comments, code fences, NaN or Infinity"
        ),
    }
}

/// A count, which some tools write as `19.0`.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct JsonCount(pub u64);

impl TryFrom<f64> for JsonCount {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        let is_count = (0.0..1e15).contains(&value) && value.fract() == 0.0;
        if is_count {
            Ok(Self(value as u64))
        } else {
            Err(format!("{value:?} is not a count"))
        }
    }
}
