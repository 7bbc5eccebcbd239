//! A trace's facts as a table and as plots.

use dryserve_reports::plot::{
    Axis, Chart, Distribution, Figure, Marker, Ridges, Series, over_time,
};
use dryserve_reports::text::{count, number, percent, remarks};
use dryserve_reports::{Page, Stats, Table};
use dryserve_sim::{Nanos, Request};
use dryserve_workloads::{LengthStats, TraceFacts};

/// The most windows in a plot over time, and the fewest requests that one has on average.
const WINDOWS: usize = 120;
const REQUESTS_A_WINDOW: usize = 5;
/// The most requests that are drawn as points.
const MAX_POINTS: usize = 1200;

pub(super) fn text(facts: &TraceFacts) -> String {
    let mut text = table(facts).text();
    if !facts.notes.is_empty() {
        text += "\n";
        text += &remarks("Note", facts.notes.clone());
    }
    text
}

pub(super) fn page(title: &str, facts: &TraceFacts) -> Page {
    let mut page = Page::new(title);
    let tiles = [
        ("Requests", Some(count(facts.requests))),
        ("Requests/s", facts.request_rate.map(number)),
        (
            "Median prompt (tokens)",
            Some(count(facts.input_len.median.into())),
        ),
        (
            "Median output (tokens)",
            Some(count(facts.output_len.median.into())),
        ),
        ("Burstiness (1 is Poisson)", facts.burstiness.map(number)),
        ("Ideal prefix hit rate", facts.ideal_hit_rate.map(percent)),
    ];
    page.tiles(
        tiles
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    page.section("Plots")
        .figures(length_plots(facts).into_iter().chain(arrival_plots(facts)));
    page.section("Facts").table(table(facts));
    if !facts.notes.is_empty() {
        page.section("Notes").list(&facts.notes);
    }
    page
}

fn table(facts: &TraceFacts) -> Table {
    let mut table = Table::new(["", facts.format]);
    let mut group = |heading: &str, rows: &[(&str, Option<String>)]| {
        table.heading(heading);
        for (name, value) in rows {
            if let Some(value) = value {
                table.row([*name, value]);
            }
        }
    };
    let whole = |n: u32| count(n.into());
    let if_any = |n: u64| (n > 0).then(|| count(n));
    group(
        "Requests",
        &[
            ("All", Some(count(facts.requests))),
            ("With no prompt", if_any(facts.zero_input)),
            ("With no output", if_any(facts.zero_output)),
            ("With a one-token output", if_any(facts.one_token_output)),
            ("From sub-agents", facts.nested_requests.and_then(if_any)),
            ("Sessions", facts.sessions.map(whole)),
        ],
    );
    group(
        "Arrivals",
        &[
            ("Duration (s)", facts.duration_s.map(number)),
            ("Requests/s", facts.request_rate.map(number)),
            (
                "Burstiness (1 is Poisson, lower is burstier)",
                facts.burstiness.map(number),
            ),
            ("Distinct times", facts.distinct_times.map(count)),
            ("Rows out of order", facts.backward_steps.and_then(if_any)),
        ],
    );
    let lengths = [
        (
            "Prompt tokens",
            facts.input_tokens,
            facts.input_len,
            facts.max_input,
        ),
        (
            "Output tokens",
            facts.output_tokens,
            facts.output_len,
            facts.max_output,
        ),
    ];
    for (heading, total, stats, most) in lengths {
        group(
            heading,
            &[
                ("Total", Some(count(total))),
                ("Mean", Some(number(stats.mean))),
                ("Median", Some(whole(stats.median))),
                ("p90", Some(whole(stats.p90))),
                ("p99", Some(whole(stats.p99))),
                ("Longest", Some(whole(most))),
            ],
        );
    }
    group(
        "Prefix reuse",
        &[
            ("Ideal hit rate", facts.ideal_hit_rate.map(percent)),
            ("Tokens a hash id", facts.block_tokens.map(whole)),
            ("Distinct hash ids", facts.distinct_ids.map(count)),
        ],
    );
    table
}

fn length_plots(facts: &TraceFacts) -> [Figure; 2] {
    let requests = &facts.workload.requests;
    let row = |label, stats: LengthStats, length: fn(&Request) -> u32| {
        let median = Some(stats.median.into());
        let p99 = Some(stats.p99.into());
        let stats = Stats {
            median,
            p99,
            ..Stats::default()
        };
        Distribution::new(
            label,
            stats,
            requests.iter().map(|request| length(request).into()),
        )
    };
    let rows = [
        row("Prompts", facts.input_len, |r| r.prompt_len),
        row("Outputs", facts.output_len, |r| r.output_len),
    ];
    let lengths = Ridges::new("Lengths", "Tokens", |tokens| count(tokens as u64), rows);

    let stride = requests.len().div_ceil(MAX_POINTS).max(1);
    let points = requests
        .iter()
        .step_by(stride)
        .map(|r| (r.prompt_len.into(), r.output_len.into()));
    let pairs = Chart::new(
        "Output against prompt",
        Axis::log("Prompt (tokens)"),
        Axis::log("Output (tokens)"),
    )
    .series(Series::scatter("", points).marker(Marker::Dot));
    let sampled = if stride > 1 {
        format!("One request in {} is drawn.", count(stride as u64))
    } else {
        String::new()
    };
    [
        lengths.figure("lengths"),
        pairs.figure("answer-against-prompt").caption(sampled),
    ]
}

/// The plots of the requests that have times of their own.
fn arrival_plots(facts: &TraceFacts) -> Vec<Figure> {
    let timed: Vec<&Request> = facts
        .workload
        .requests
        .iter()
        .filter(|r| !r.follow_up)
        .collect();
    let span_s = timed.last().map_or(0.0, |last| last.arrival.as_secs());
    if span_s == 0.0 {
        return Vec::new();
    }
    let windows = (timed.len() / REQUESTS_A_WINDOW).clamp(2, WINDOWS);
    let window_s = span_s / windows as f64;
    let rate = |amount: fn(&Request) -> u32| {
        let mut rates = vec![0.0; windows];
        for request in &timed {
            let window = (request.arrival.as_secs() / window_s) as usize;
            rates[window.min(windows - 1)] += f64::from(amount(request)) / window_s;
        }
        let middles = (0..windows).map(|window| (window as f64 + 0.5) * window_s);
        middles.zip(rates).collect::<Vec<_>>()
    };
    let mut caption = format!("Means over windows of {} s.", number(window_s));
    if facts.workload.requests.len() > timed.len() {
        caption += " Turns that wait for an earlier output are left out.";
    }
    let tokens = vec![
        ("Prompts", rate(|r| r.prompt_len)),
        ("Outputs", rate(|r| r.output_len)),
    ];
    let rates = [
        over_time(
            "rate-over-time",
            "Requests over time",
            Axis::linear("Requests/s"),
            vec![("", rate(|_| 1))],
        ),
        over_time(
            "tokens-over-time",
            "Tokens over time",
            Axis::linear("Tokens/s"),
            tokens,
        ),
    ];
    let rates = rates
        .into_iter()
        .flatten()
        .map(|figure| figure.caption(&caption));
    rates.chain([peak_rates(&timed, span_s)]).collect()
}

fn most_arrivals_within(timed: &[&Request], window: Nanos) -> usize {
    let mut first = 0;
    let mut most = 0;
    for (last, request) in timed.iter().enumerate() {
        while request.arrival - timed[first].arrival >= window {
            first += 1;
        }
        most = most.max(last + 1 - first);
    }
    most
}

/// How far the busiest stretch of each length is above the mean.
fn peak_rates(timed: &[&Request], span_s: f64) -> Figure {
    let mean = timed.len() as f64 / span_s;
    let mut points = Vec::new();
    let mut window_s = span_s;
    // Down to a window that holds one request on average.
    while window_s * mean >= 1.0 {
        let most = most_arrivals_within(timed, Nanos::from_secs(window_s).max(Nanos(1)));
        points.push((window_s, most as f64 / window_s));
        window_s /= 3.0;
    }
    Chart::new(
        "Bursts",
        Axis::log("Length of the window (s)"),
        Axis::linear("Requests/s"),
    )
    .series(Series::line("Busiest window", points).with_markers())
    .horizontal_rule(mean, "mean")
    .figure("bursts")
    .caption(
        "The highest rate that is held for so long. A fleet must absorb it within its targets.",
    )
}
