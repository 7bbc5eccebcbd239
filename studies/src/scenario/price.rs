//! What a GPU costs.

use std::fmt;
use std::str::FromStr;

/// The price of one GPU for one hour, written `h100=2.5`.
#[derive(Debug, Clone, PartialEq)]
pub struct Price {
    /// The GPU, as `--gpu` names it.
    pub gpu: String,
    /// US dollars an hour.
    pub usd_per_hour: f64,
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (gpu, price) = text
            .rsplit_once('=')
            .ok_or("write it as GPU=USD_PER_HOUR, such as h100=2.5")?;
        match price.trim().trim_start_matches('$').parse() {
            Ok(usd_per_hour) if usd_per_hour > 0.0 && usd_per_hour < 1e9 => Ok(Self {
                gpu: gpu.trim().to_owned(),
                usd_per_hour,
            }),
            _ => Err(format!("`{price}` is not a positive price, such as 2.5")),
        }
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.gpu, self.usd_per_hour)
    }
}

dryserve_settings::text_setting!(Price);
