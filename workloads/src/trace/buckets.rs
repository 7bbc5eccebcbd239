//! UsageCounts exports, whose rows each count the requests of an interval and sum their tokens.

use std::path::Path;

use dryserve_sim::{MAX_TOKENS, Nanos, Request, Workload};

use super::layout::BucketTokens;
use super::row::{TraceRow, UsageCounts};
use super::ticks::RandomTimes;
use crate::Error;
use crate::limits::MAX_REQUESTS;

/// No export sums more than a year.
const LONGEST_BUCKET: Nanos = Nanos(366 * 86_400 * 1_000_000_000);
/// The cure for tokens that were taken for sums and are not.
const NOT_SUMS: &str = "if they are each request's, name the columns `input_len` and \
    `output_len`; if the count is not one of requests, give --trace-column requests=";

struct UsageBucket {
    line: u64,
    start: Option<Nanos>,
    is_dated: bool,
    end: Option<Nanos>,
    requests: u64,
    input_tokens: u64,
    output_tokens: u64,
    max_tokens: Option<u32>,
}

impl UsageBucket {
    /// The bucket that `row` describes, with its tokens as sums.
    fn of(row: &TraceRow, tokens: BucketTokens) -> Result<Self, String> {
        let UsageCounts {
            requests,
            input_tokens,
            output_tokens,
            end,
        } = row.usage;
        let mut bucket = Self {
            line: row.line,
            start: row.time,
            is_dated: row.is_dated,
            end,
            requests: requests.unwrap_or(0),
            input_tokens: input_tokens.unwrap_or(0),
            output_tokens: output_tokens.unwrap_or(0),
            max_tokens: row.max_tokens,
        };
        let is_idle = bucket.requests == 0 && bucket.input_tokens == 0 && bucket.output_tokens == 0;
        if !is_idle && [requests, input_tokens, output_tokens].contains(&None) {
            return Err("the count of requests or of tokens is missing: fill it in".to_owned());
        }
        let requests = bucket.requests;
        if tokens == BucketTokens::OfEach {
            bucket.input_tokens = bucket.input_tokens.saturating_mul(requests);
            bucket.output_tokens = bucket.output_tokens.saturating_mul(requests);
        }
        let too_few = 1..requests;
        if too_few.contains(&bucket.input_tokens) || too_few.contains(&bucket.output_tokens) {
            return Err(format!(
                "its tokens are too few to be the sums of {requests} requests: {NOT_SUMS}"
            ));
        }
        if bucket.input_tokens.max(bucket.output_tokens)
            > requests.saturating_mul(MAX_TOKENS.into())
        {
            return Err(format!(
                "its tokens are too many for {requests} requests: correct the row"
            ));
        }
        Ok(bucket)
    }
}

/// Turns rows with counts into a row for each request.
pub(super) struct Buckets<'a> {
    path: &'a Path,
    tokens: BucketTokens,
    /// Rows are held until the end, since a bucket may last until the next one.
    held: Vec<UsageBucket>,
    /// The requests in `held`.
    requests: u64,
    /// The time of the last row that was not held.
    last_single: Option<Nanos>,
}

impl<'a> Buckets<'a> {
    pub(super) fn new(path: &'a Path, tokens: BucketTokens) -> Self {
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
        row: &mut TraceRow,
        mut sink: impl FnMut(&mut TraceRow) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let bucket = UsageBucket::of(row, self.tokens)
            .map_err(|fault| Error::at(self.path, row.line, fault))?;
        if bucket.requests == 1 && self.requests == 0 {
            row.input = Some(bucket.input_tokens as u32);
            row.output = Some(bucket.output_tokens as u32);
            self.last_single = row.time;
            return sink(row);
        }
        self.requests = self.requests.saturating_add(bucket.requests);
        if self.requests > MAX_REQUESTS as u64 {
            let cure = format!("a workload may have at most {MAX_REQUESTS} requests: use a part");
            return Err(Error::at(self.path, row.line, cure));
        }
        self.held.push(bucket);
        Ok(())
    }

    /// Hands each request to `sink`, and returns a note on what was assumed.
    pub(super) fn finish(
        mut self,
        mut sink: impl FnMut(&mut TraceRow) -> Result<(), Error>,
    ) -> Result<Option<String>, Error> {
        if self.requests == 0 {
            return Ok(None);
        }
        self.held.sort_by_key(|bucket| bucket.start);
        self.check_sums()?;
        let usual_length = self.shortest_gap();
        let mut random_times = RandomTimes::default();
        for bucket in self.held.iter().filter(|bucket| bucket.requests > 0) {
            let times = match bucket.start {
                Some(start) => {
                    let length = self.length(bucket, start, usual_length)?;
                    random_times.within(start, length, bucket.requests as usize)
                }
                None => &[],
            };
            let mut row = TraceRow {
                line: bucket.line,
                is_dated: bucket.is_dated,
                max_tokens: bucket.max_tokens,
                ..TraceRow::default()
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
        Ok(Some(self.note()))
    }

    /// The least time between two different starts.
    fn shortest_gap(&self) -> Option<Nanos> {
        let mut starts: Vec<Nanos> = self.held.iter().filter_map(|bucket| bucket.start).collect();
        starts.extend(self.last_single);
        starts.sort_unstable();
        starts.dedup();
        starts.windows(2).map(|pair| pair[1] - pair[0]).min()
    }

    fn note(&self) -> String {
        let input_tokens: f64 = self
            .held
            .iter()
            .map(|bucket| bucket.input_tokens as f64)
            .sum();
        let output_tokens: f64 = self
            .held
            .iter()
            .map(|bucket| bucket.output_tokens as f64)
            .sum();
        format!(
            "rows with counts stand for {} requests, with means of {:.0} input and {:.0} output \
             tokens; each row's requests are taken to be equally long and to arrive at random \
             within its interval, so real tail latencies may be higher",
            self.requests,
            input_tokens / self.requests as f64,
            output_tokens / self.requests as f64,
        )
    }

    /// How long the bucket that begins at `start` lasts.
    fn length(
        &self,
        bucket: &UsageBucket,
        start: Nanos,
        usual: Option<Nanos>,
    ) -> Result<Nanos, Error> {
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
        if self.tokens == BucketTokens::OfEach {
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
pub(super) fn look_like_buckets(workload: &Workload) -> bool {
    const MINUTE_NS: u64 = 60_000_000_000;
    const LONG_OUTPUT: u64 = 2048;
    let requests = &workload.requests;
    let first = requests[0].arrival;
    let is_on_a_minute = |request: &Request| {
        !request.follow_up && (request.arrival - first).0.is_multiple_of(MINUTE_NS)
    };
    if !requests.iter().all(is_on_a_minute) {
        return false;
    }
    let distinct_times = requests.chunk_by(|a, b| a.arrival == b.arrival).count();
    let output_tokens: u64 = requests
        .iter()
        .map(|request| u64::from(request.output_len))
        .sum();
    distinct_times >= 3
        && requests.len() <= 4 * distinct_times
        && output_tokens >= LONG_OUTPUT * requests.len() as u64
}
