//! Serde's side of the settings that are not plain numbers, switches or strings.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::scalar_text;

/// Makes a type a setting that is written as text, by its `FromStr` and `Display`. It implements
/// `Serialize`, `Deserialize` and `JsonSchema`.
#[macro_export]
macro_rules! text_setting {
    ($type:ty) => {
        const _: () = {
            use $crate::macro_support::{schemars, serde};

            impl serde::Serialize for $type {
                fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                    to.collect_str(self)
                }
            }

            impl<'de> serde::Deserialize<'de> for $type {
                fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                    let text = <String as serde::Deserialize>::deserialize(from)?;
                    text.parse().map_err(serde::de::Error::custom)
                }
            }

            impl schemars::JsonSchema for $type {
                fn schema_name() -> std::borrow::Cow<'static, str> {
                    stringify!($type).into()
                }

                fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                    <String as schemars::JsonSchema>::json_schema(generator)
                }
            }
        };
    };
}

/// The body of a `deserialize_with` function for an optional number with a notation of its own.
/// The field also needs `"parses_text" = true`.
pub fn parse_with<'de, D: Deserializer<'de>, T, E: Display>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(None),
        value => parse(&scalar_text(&value))
            .map(Some)
            .map_err(D::Error::custom),
    }
}

/// A `deserialize_with` function for a list of a type that has only `FromStr`. The field also needs
/// `#[schemars(with = "Vec<String>")]`.
pub fn parse_each<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    Vec::<String>::deserialize(deserializer)?
        .iter()
        .map(|text| text.parse().map_err(D::Error::custom))
        .collect()
}

/// For `#[serde(with)]` on an `Option<f64>` that may be infinite, which JSON numbers cannot be.
pub mod number_or_inf {
    use serde::{Deserializer, Serialize, Serializer};

    /// Writes infinity as `"inf"`.
    pub fn serialize<S: Serializer>(value: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
        match value {
            Some(f64::INFINITY) => serializer.serialize_str("inf"),
            _ => value.serialize(serializer),
        }
    }

    /// Refuses NaN and negative infinity.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
        super::parse_with(from, |text| match text.parse::<f64>() {
            Ok(number) if number > f64::NEG_INFINITY => Ok(number),
            _ => Err("give a number, or `inf`"),
        })
    }
}

/// For `#[serde(with)]` on an `Option<PathBuf>`. Serde alone refuses a path that is not Unicode.
pub mod any_path {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    pub(crate) enum PathForm {
        Unicode(String),
        Native(OsString),
    }

    impl From<OsString> for PathForm {
        fn from(path: OsString) -> Self {
            path.into_string().map_or_else(Self::Native, Self::Unicode)
        }
    }

    /// Writes a string if it can, and otherwise the operating system's bytes.
    pub fn serialize<S: Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
        let path = path.clone().map(PathBuf::into_os_string);
        path.map(PathForm::from).serialize(to)
    }

    /// Reads either form.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::deserialize(from)?.map(|form| match form {
            PathForm::Unicode(path) => path.into(),
            PathForm::Native(path) => path.into(),
        }))
    }
}
