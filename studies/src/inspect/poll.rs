//! Scraping a server that the user names.

use std::io::{self, BufReader, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use dryserve_formats::read::{ReadError, Scrape, read_scrapes};

use super::options::{InspectOptions, LONGEST_INTERVAL_S};
use super::source::unreadable;
use crate::Error;
use crate::error::require;

const TIMEOUT_S: u64 = 10;
const LARGEST_BODY_MIB: u64 = 64;
const MAX_SCRAPES: u32 = 10_000;

pub(super) struct PolledScrapes {
    pub scrapes: Vec<Scrape>,
    /// Why there are fewer than were asked for, if the server stopped answering.
    pub note: Option<String>,
}

/// Scrapes `url` at an interval. It is an error for either of the first two scrapes to fail.
pub(super) fn poll(url: &str, options: &InspectOptions) -> Result<PolledScrapes, Error> {
    let interval = options.interval.unwrap_or(10.0);
    let count = options.scrapes.unwrap_or(2);
    require(
        (0.001..LONGEST_INTERVAL_S).contains(&interval),
        "--interval must be seconds, from 0.001 to a year",
    )?;
    require(
        (1..=MAX_SCRAPES).contains(&count),
        &format!("--scrapes must be from 1 to {MAX_SCRAPES}"),
    )?;
    // The URL is not quoted here, as it may hold a password.
    require(
        url.strip_prefix("http://")
            .and_then(|rest| rest.split('/').next())
            .is_some_and(|host| !host.contains('@')),
        "only plain http:// without a login can be scraped; save scrapes with curl, and give the files",
    )?;
    let start = Instant::now();
    let mut scrapes = Vec::new();
    for index in 0..count {
        let due = Duration::from_secs_f64(interval * f64::from(index));
        std::thread::sleep(due.saturating_sub(start.elapsed()));
        match scrape(url, start) {
            Ok(scrape) => scrapes.push(scrape),
            Err(error) if index < 2 => return Err(unreadable(Path::new(url), error)),
            Err(error) => {
                let note = Some(format!("Scraping stopped after {index}: {error}."));
                return Ok(PolledScrapes { scrapes, note });
            }
        }
    }
    Ok(PolledScrapes {
        scrapes,
        note: None,
    })
}

fn scrape(url: &str, start: Instant) -> Result<Scrape, ReadError> {
    // Only the server that the user named is asked, so a redirect is not followed.
    let request = minreq::get(url)
        .with_follow_redirects(false)
        .with_timeout(TIMEOUT_S);
    let request = request
        .with_max_headers_size(1 << 16)
        .with_max_status_line_length(1 << 12);
    let response = request
        .with_header("Accept", "text/plain")
        .send_lazy()
        .map_err(io::Error::other)?;
    let at = Some(start.elapsed().as_secs_f64());
    if response.status_code != 200 {
        let status = response.status_code;
        return Err(ReadError::File(format!(
            "the server answered {status}; give the URL of its /metrics"
        )));
    }
    let mut body = BufReader::new(response.take(LARGEST_BODY_MIB << 20));
    let scrapes = read_scrapes(&mut body);
    if body.get_ref().limit() == 0 {
        return Err(ReadError::File(format!(
            "its answer is over {LARGEST_BODY_MIB} MiB"
        )));
    }
    let Ok([mut scrape]) = <[Scrape; 1]>::try_from(scrapes?) else {
        let cause = "its values have different timestamps; scrape vLLM itself";
        return Err(ReadError::File(cause.to_owned()));
    };
    scrape.at = at;
    Ok(scrape)
}
