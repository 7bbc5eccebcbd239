//! Proptest strategies for cases that stress a scheduler.
//!
//! In a small case everything is tiny, so that pools fill, prefixes collide and limits bind within
//! a few steps. Each choice shrinks towards the plainest value.

mod large;

pub use large::large_cases;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, json};

use crate::{Case, CaseRequest};

/// A policy's options that cases vary, each with the values to try.
pub type Trials = Vec<(&'static str, &'static [&'static str])>;

/// The limits that all policies share, as a case's `config`.
pub fn limits() -> impl Strategy<Value = Map<String, Value>> + Clone {
    let groups = prop_oneof![
        6 => Just(json!([null])),
        1 => select(vec![json!([3]), json!([null, 4]), json!([2, 2, null]), json!([null, 3, 7])]),
    ];
    let sizes = (
        select(vec![4, 2, 1]),
        select(vec![48, 24, 12]),
        select(vec![200, 60, 40, 28, 20, 12]),
    );
    let batch = (select(vec![64, 16, 8, 5, 2]), select(vec![8, 4, 2, 1]));
    let switches = (
        prop::bool::weighted(0.75),
        any::<bool>(),
        select(vec![None, Some(true), Some(true), Some(false)]),
    );
    let parallel = (
        select(vec![1, 1, 1, 1, 2, 3]),
        select(vec![1, 1, 1, 1, 1, 1, 1, 2]),
    );
    (sizes, batch, switches, parallel, groups).prop_map(
        |(sizes, batch, switches, parallel, groups)| {
            let (page, context, pool): (usize, usize, usize) = sizes;
            let blocks = pool / page * groups.as_array().map_or(1, Vec::len) + 1;
            let settings = [
                ("block_size", json!(page)),
                ("num_blocks", json!(blocks)),
                ("max_model_len", json!(context)),
                ("max_num_batched_tokens", json!(batch.0)),
                ("max_num_seqs", json!(batch.1)),
                ("enable_prefix_caching", json!(switches.0)),
                ("async_scheduling", json!(switches.1)),
                ("enable_chunked_prefill", json!(switches.2)),
                ("kv_groups", groups),
                ("num_ranks", json!(parallel.0)),
                ("pipeline_stages", json!(parallel.1)),
            ];
            settings
                .into_iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(key, value)| (key.to_owned(), value))
                .collect()
        },
    )
}

/// How a prompt relates to earlier ones.
#[derive(Debug, Clone, Copy)]
enum Opening {
    Private,
    /// So many tokens of one of a few shared prefixes, and then its own.
    Shared(i64, u32),
    /// An earlier prompt again, so many requests back.
    Repeat(usize),
    /// An earlier prompt and its answer, and then its own tokens.
    FollowUp(usize),
}

/// Up to `most` requests, with shared prefixes, quoted answers, classes, targets and aborts.
pub fn requests(most: usize) -> impl Strategy<Value = Vec<CaseRequest>> + Clone {
    let opening = prop_oneof![
        3 => Just(Opening::Private),
        4 => (0..2i64, 1..=10u32).prop_map(|(prefix, tokens)| Opening::Shared(prefix, tokens)),
        2 => (1..=3usize).prop_map(Opening::Repeat),
        1 => (1..=3usize).prop_map(Opening::FollowUp),
    ];
    let timing = (
        select(vec![0, 0, 0, 1, 1, 2, 5, 15]),
        prop::option::weighted(0.12, 0..12u32),
    );
    let lengths = (
        prop_oneof![4 => 1..=8u32, 1 => 1..=24u32],
        1..=12u32,
        select(vec![0, 0, 1, 9]),
    );
    let class = (
        select(vec![0, 0, 1, 20]),
        0..2u16,
        targets_ms(),
        targets_ms(),
    );
    vec((opening, timing, lengths, class, 0..=3u32), 1..=most).prop_map(|drafts| {
        let (mut requests, mut step) = (Vec::<CaseRequest>::new(), 0);
        for (id, (opening, timing, lengths, class, accepted)) in (0..).zip(drafts) {
            let (gap, patience) = timing;
            let (own, output_len, slack) = lengths;
            let (priority, tenant, ttft_target_ms, tpot_target_ms) = class;
            let earlier = |back: usize| requests.get(requests.len().saturating_sub(back));
            let own = (100 + i64::from(id), own);
            let prompt = match opening {
                Opening::Private => None,
                Opening::Shared(prefix, tokens) => Some(vec![(prefix, tokens), own]),
                Opening::Repeat(back) => earlier(back).map(|earlier| earlier.prompt.clone()),
                Opening::FollowUp(back) => earlier(back).map(|earlier| {
                    [
                        &earlier.prompt[..],
                        &[(-1 - i64::from(earlier.id), earlier.output_len), own],
                    ]
                    .concat()
                }),
            };
            let prompt = prompt.unwrap_or(vec![own]);
            step += gap;
            requests.push(CaseRequest {
                id,
                arrival_step: step,
                prompt_len: prompt.iter().map(|(_, tokens)| tokens).sum(),
                prompt,
                output_len,
                max_tokens: output_len + slack,
                priority,
                tenant: (tenant > 0).then_some(tenant),
                ttft_target_ms,
                tpot_target_ms,
                abort_step: patience.map(|patience| step + patience),
                accepted: vec![accepted, accepted / 2],
            });
        }
        requests
    })
}

/// Latency targets in milliseconds, from none to one that no step can meet. A step takes 10.
fn targets_ms() -> impl Strategy<Value = Option<u32>> + Clone {
    select(vec![
        None,
        None,
        None,
        Some(1000),
        Some(50),
        Some(15),
        Some(5),
    ])
}

/// Small cases. Each of a policy's `trials` is left alone, or set to one of its values.
pub fn cases(trials: Trials) -> impl Strategy<Value = Case> + Clone {
    (requests(8), limits(), options(trials)).prop_map(|(requests, mut config, options)| {
        config.extend(options);
        Case::new(config, requests)
    })
}

fn options(trials: Trials) -> impl Strategy<Value = Map<String, Value>> + Clone {
    let choices: Vec<_> = trials
        .iter()
        .map(|(_, values)| prop::option::weighted(0.4, select(*values)))
        .collect();
    choices.prop_map(move |choices| {
        let mut options = Map::new();
        for ((key, _), choice) in trials.iter().zip(choices) {
            if let Some(text) = choice {
                options.insert(
                    (*key).to_owned(),
                    serde_json::from_str(text).unwrap_or(json!(text)),
                );
            }
        }
        options
    })
}
