//! Usage exports, whose rows each count the requests of an interval and sum their tokens.

use std::path::Path;

use dryserve_sim::{MAX_TOKENS, Nanos, Workload};

use super::row::Row;
use super::ticks::Scatter;
use crate::Error;
use crate::limits::MAX_REQUESTS;

/// No export sums more than a year.
const LONGEST_BUCKET: Nanos = Nanos(366 * 86_400 * 1_000_000_000);
/// The cure for tokens that were taken for sums and are not.
const NOT_SUMS: &str = "if they are each request's, name the columns `input_len` and \
    `output_len`; if the count is not one of requests, give --trace-column requests=";

/// What the token columns beside a count of requests hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Tokens {
    Summed,
    OfEach,
}

/// The fields that only a row with a count of requests has. Its sums may pass any request's limit.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) requests: Option<u64>,
    pub(super) input_tokens: Option<u64>,
    pub(super) output_tokens: Option<u64>,
    pub(super) end: Option<Nanos>,
}

struct Bucket {
    line: u64,
    start: Option<Nanos>,
    is_dated: bool,
    end: Option<Nanos>,
    requests: u64,
    input_tokens: u64,
    output_tokens: u64,
    max_tokens: Option<u32>,
}

/// Turns rows with counts into a row for each request.
pub(super) struct Buckets<'a> {
    path: &'a Path,
    tokens: Tokens,
    /// Rows are held until the end, since a bucket may last until the next one.
    held: Vec<Bucket>,
    /// The requests in `held`.
    requests: u64,
    /// The time of the last row that was not held.
    last_single: Option<Nanos>,
}

impl<'a> Buckets<'a> {
    pub(super) fn new(path: &'a Path, tokens: Tokens) -> Self {
        Self {
            path,
            tokens,
            held: Vec::new(),
            requests: 0,
            last_single: None,
        }
    }

    /// Holds the bucket in `row`. Until a row counts several requests the file may be an ordinary
    /// log, so a row of one request goes to `sink` as it is.
    pub(super) fn add(
        &mut self,
        row: &mut Row,
        mut sink: impl FnMut(&mut Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let fault = |message: &str| Err(Error::at(self.path, row.line, message));
        let Usage {
            requests,
            input_tokens,
            output_tokens,
            end,
        } = row.usage;
        let is_idle = [requests, input_tokens, output_tokens]
            .iter()
            .all(|n| n.unwrap_or(0) == 0);
        let (requests, input_tokens, output_tokens) = match (requests, input_tokens, output_tokens)
        {
            _ if is_idle => (0, 0, 0),
            (Some(requests), Some(input), Some(output)) => match self.tokens {
                Tokens::Summed => (requests, input, output),
                Tokens::OfEach => (
                    requests,
                    input.saturating_mul(requests),
                    output.saturating_mul(requests),
                ),
            },
            _ => return fault("the count of requests or of tokens is missing: fill it in"),
        };
        if [input_tokens, output_tokens]
            .iter()
            .any(|tokens| (1..requests).contains(tokens))
        {
            return fault(&format!(
                "its tokens are too few to be the sums of {requests} requests: {NOT_SUMS}"
            ));
        }
        if input_tokens.max(output_tokens) > requests.saturating_mul(MAX_TOKENS.into()) {
            return fault(&format!(
                "its tokens are too many for {requests} requests: correct the row"
            ));
        }
        if requests == 1 && self.requests == 0 {
            row.input = Some(input_tokens as u32);
            row.output = Some(output_tokens as u32);
            self.last_single = row.time;
            return sink(row);
        }
        self.requests = self.requests.saturating_add(requests);
        if self.requests > MAX_REQUESTS as u64 {
            return fault(&format!(
                "a workload may have at most {MAX_REQUESTS} requests: use a part"
            ));
        }
        self.held.push(Bucket {
            line: row.line,
            start: row.time,
            is_dated: row.is_dated,
            end,
            requests,
            input_tokens,
            output_tokens,
            max_tokens: row.max_tokens,
        });
        Ok(())
    }

    /// Hands each request to `sink`, and returns a note on what was assumed.
    pub(super) fn finish(
        mut self,
        mut sink: impl FnMut(&mut Row) -> Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        if self.requests == 0 {
            return Ok(None);
        }
        self.held.sort_by_key(|bucket| bucket.start);
        self.check_sums()?;
        let mut starts: Vec<Nanos> = self
            .held
            .iter()
            .filter_map(|bucket| bucket.start)
            .chain(self.last_single)
            .collect();
        starts.sort_unstable();
        starts.dedup();
        let usual_length = starts.windows(2).map(|pair| pair[1] - pair[0]).min();
        let mut scatter = Scatter::default();
        for bucket in self.held.iter().filter(|bucket| bucket.requests > 0) {
            let times = match bucket.start {
                Some(start) => {
                    let length = self.length(bucket, start, usual_length)?;
                    scatter.within(start, length, bucket.requests as usize)
                }
                None => &[],
            };
            let mut row = Row {
                line: bucket.line,
                is_dated: bucket.is_dated,
                max_tokens: bucket.max_tokens,
                ..Row::default()
            };
            for index in 0..bucket.requests {
                // The first requests take the remainder, so that the sums are kept.
                let share =
                    |sum: u64| sum / bucket.requests + u64::from(index < sum % bucket.requests);
                row.time = times.get(index as usize).copied();
                row.input = Some(share(bucket.input_tokens) as u32);
                row.output = Some(share(bucket.output_tokens) as u32);
                sink(&mut row)?;
            }
        }
        let mean = |tokens: fn(&Bucket) -> u64| {
            self.held
                .iter()
                .map(|bucket| tokens(bucket) as f64)
                .sum::<f64>()
                / self.requests as f64
        };
        Ok(Some(format!(
            "rows with counts stand for {} requests, with means of {:.0} input and {:.0} output tokens; each \
             row's requests are taken to be equally long and to arrive at random within its \
             interval, so real tail latencies may be higher",
            self.requests,
            mean(|bucket| bucket.input_tokens),
            mean(|bucket| bucket.output_tokens),
        )))
    }

    /// How long the bucket that begins at `start` lasts.
    fn length(&self, bucket: &Bucket, start: Nanos, usual: Option<Nanos>) -> Result<Nanos, Error> {
        let fault = |message| Err(Error::at(self.path, bucket.line, message));
        match (bucket.end, usual) {
            (Some(end), _) if end > start && end - start <= LONGEST_BUCKET => Ok(end - start),
            (Some(_), _) => fault(
                "its end is not within a year after its start: correct it, or leave the column \
                 out with --trace-column end=",
            ),
            (None, Some(length)) => Ok(length),
            (None, None) => {
                fault("the length of its interval is unknown: add an `end_time` column")
            }
        }
    }

    /// Refuses to take tokens for sums where they may well be each request's.
    fn check_sums(&self) -> Result<(), Error> {
        let busy = || self.held.iter().filter(|bucket| bucket.input_tokens > 0);
        if self.tokens == Tokens::OfEach {
            return Ok(());
        }
        if busy().all(|bucket| bucket.start.is_none()) {
            let cure = format!(
                "its rows count requests but have no times, so their tokens may not be sums: if \
                 they are, name the times with --trace-column time=NAME; {NOT_SUMS}"
            );
            return Err(Error::file(self.path, cure));
        }
        let of_sums = log_variance(busy().map(|bucket| bucket.input_tokens as f64));
        let of_means = log_variance(busy().map(|b| b.input_tokens as f64 / b.requests as f64));
        // Real sums rise and fall with the count, so dividing by it makes them steadier.
        if busy().count() >= 3 && of_means > 10.0 * of_sums + 0.01 {
            let cure = format!("its tokens do not grow with its counts, as sums would: {NOT_SUMS}");
            return Err(Error::file(self.path, cure));
        }
        Ok(())
    }
}

fn log_variance(values: impl Iterator<Item = f64>) -> f64 {
    let logs: Vec<f64> = values.map(libm::log).collect();
    let mean = logs.iter().sum::<f64>() / logs.len() as f64;
    logs.iter()
        .map(|log| (log - mean) * (log - mean))
        .sum::<f64>()
        / logs.len() as f64
}

/// Whether a sorted workload looks like buckets that were read as one request each: a few rows on
/// each of several whole minutes, with outputs too long for ordinary requests.
pub(super) fn look_unread(workload: &Workload) -> bool {
    const MINUTE_NS: u64 = 60_000_000_000;
    const LONG_OUTPUT: u64 = 2048;
    let requests = &workload.requests;
    let first = requests[0].arrival;
    if !requests
        .iter()
        .all(|r| !r.follow_up && (r.arrival - first).0.is_multiple_of(MINUTE_NS))
    {
        return false;
    }
    let stamps = requests.chunk_by(|a, b| a.arrival == b.arrival).count();
    let output_tokens: u64 = requests
        .iter()
        .map(|request| u64::from(request.output_len))
        .sum();
    stamps >= 3
        && requests.len() <= 4 * stamps
        && output_tokens >= LONG_OUTPUT * requests.len() as u64
}
