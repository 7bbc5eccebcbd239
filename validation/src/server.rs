//! Fits the end-to-end parameters to a user's own server.

use dryserve_cost::{Deployment, Profile, Tuning};
use dryserve_policies::{PolicySpec, Registry};
use dryserve_reports::read::BenchResult;
use dryserve_sim::{MAX_TOKENS, Nanos, Text, Workload, random};
use dryserve_workloads::WorkloadOptions;
use serde::Serialize;

use super::case::{Client, Load};
use super::fit::{Estimate, Trial};
use super::{Case, Error, Figures, Metric};
use dryserve_studies::Scenario;

/// A run on the very server is worth several on others, since nothing else differs.
const RUN_WORTH: f64 = 8.0;
/// One server can be this many times further from the usual than the mean of many can.
const BREADTH: f64 = 2.0;
const ROUNDS: usize = 4;
/// How far from their mean the lengths are drawn, where a result shows only that they differed.
const LENGTH_SPREAD: f64 = 0.12;
/// With more results than this, they are left out several at a time.
const MOST_FOLDS: usize = 8;

/// One result of `vllm bench serve`, and how well it is predicted.
#[derive(Debug, Clone, Serialize)]
pub struct Benchmark {
    /// Its file.
    pub name: String,
    /// What it measured.
    pub measured: Figures,
    /// The prediction before the fit.
    pub before: Figures,
    /// The prediction of a fit that did not see it. A lone result cannot be left out.
    pub held_out: Option<Figures>,
}

/// The parameters of one server.
#[derive(Debug, Clone, Serialize)]
pub struct ServerFit {
    /// The GPU's profile, with the fitted parameters.
    #[serde(skip)]
    pub profile: Profile,
    /// The parameters before the fit.
    pub before: Tuning,
    /// Those fitted to all the results.
    pub after: Tuning,
    /// The results.
    pub results: Vec<Benchmark>,
    /// Their mean absolute percentage error before the fit.
    pub mape_before: Figures,
    /// The same when each is predicted by a fit that did not see it.
    pub mape_held_out: Figures,
}

/// Fits the parameters of `policy`'s engine on `deployment` to the named `results`. `scenario` gives
/// the server's scheduler flags and any KV offloading.
pub fn fit_server(
    deployment: &Deployment,
    policy: &PolicySpec,
    scenario: &Scenario,
    registry: &Registry,
    results: &[(String, BenchResult)],
) -> Result<ServerFit, Error> {
    let prepare = |(name, result): &(String, BenchResult)| {
        let named = |error| Error::Input(format!("{name}: {error}"));
        let loads = vec![Load {
            workload: workload(result).map_err(named)?,
            warm_up: 0,
        }];
        let client = Client {
            over_http: true,
            times_from_queue: false,
        };
        let case = Case::new(
            deployment.clone().under_benchmark(),
            policy,
            scenario.clone(),
            registry,
            loads,
            client,
        )?;
        let before = case.predict(case.tuning()).map_err(named)?;
        Ok((
            case,
            Benchmark {
                name: name.clone(),
                measured: measured(result),
                before,
                held_out: None,
            },
        ))
    };
    let (cases, mut results): (Vec<_>, Vec<_>) =
        results.iter().map(prepare).collect::<Result<_, Error>>()?;
    let first = cases
        .first()
        .ok_or_else(|| Error::Input("there is no result to fit to".into()))?;
    let (runtime, before) = (first.facts().runtime, first.tuning());
    let measured: Vec<_> = results.iter().map(|result| result.measured).collect();
    let fit = |is_used: &dyn Fn(usize) -> bool| {
        let used = cases
            .iter()
            .zip(&measured)
            .enumerate()
            .filter(|(at, _)| is_used(*at));
        let trials: Vec<_> = used
            .map(|(_, (case, &measured))| Trial {
                subject: case,
                measured,
                weight: RUN_WORTH,
            })
            .collect();
        let mut estimate = Estimate::new([(runtime, before)].into(), BREADTH);
        estimate
            .fit(&trials, ROUNDS)
            .map(|_| estimate.rounded(runtime))
    };
    let folds = cases.len().min(MOST_FOLDS);
    for fold in (0..folds).filter(|_| folds > 1) {
        let tuning = fit(&|at| at % folds != fold)?;
        for at in (fold..cases.len()).step_by(folds) {
            results[at].held_out = Some(cases[at].predict(tuning)?);
        }
    }
    let mape = |predicted: fn(&Benchmark) -> Option<Figures>| {
        let errors = results
            .iter()
            .filter_map(|result| Some(predicted(result)?.errors_pct(&result.measured)));
        Figures::mean(&errors.collect::<Vec<_>>())
    };
    let (mape_before, mape_held_out) = (
        mape(|result| Some(result.before)),
        mape(|result| result.held_out),
    );
    let (after, mut profile) = (fit(&|_| true)?, deployment.profile().clone());
    profile.engines.insert(runtime, after);
    let error = |metric| {
        mape_held_out
            .get(metric)
            .map_or("not measured".into(), |pct| format!("{pct:.1}%"))
    };
    let account = format!(
        "{} results of {} on {} GPUs; on results left out, TPOT error {}, TTFT error {}",
        results.len(),
        deployment.model().name,
        deployment.gpus(),
        error(Metric::Tpot),
        error(Metric::Ttft),
    );
    profile
        .provenance
        .insert(Profile::calibration_key(runtime), account);
    Ok(ServerFit {
        profile,
        before,
        after,
        results,
        mape_before,
        mape_held_out,
    })
}

fn measured(result: &BenchResult) -> Figures {
    Figures::from_fn(|metric| {
        let value = match metric {
            Metric::Tpot => result.latency("mean_tpot_ms"),
            Metric::Ttft => result.latency("mean_ttft_ms"),
            Metric::E2e => result.latency("mean_e2el_ms"),
            Metric::Throughput => result
                .total_output_tokens
                .map(|tokens| tokens as f64 / result.duration),
        };
        value.filter(|value| value.is_normal())
    })
}

/// The recorded requests where the file has them, and otherwise requests about the mean lengths.
fn workload(result: &BenchResult) -> Result<Workload, Error> {
    let totals = result.total_input_tokens.zip(result.total_output_tokens);
    let Some((inputs, outputs)) = totals.filter(|_| result.completed > 0) else {
        return Err(Error::Input(
            "it has no completed request with token counts to fit to".into(),
        ));
    };
    let detailed = !result.input_lens.is_empty();
    let count = if detailed {
        result.input_lens.len() as u64
    } else {
        result.completed
    };
    let pacing = WorkloadOptions {
        num_prompts: Some(count.try_into().unwrap_or(u32::MAX)),
        request_rate: Some(result.request_rate.unwrap_or(f64::INFINITY)),
        burstiness: result.burstiness.filter(|_| result.request_rate.is_some()),
        random_input_len: Some(1),
        random_output_len: Some(1),
        ..WorkloadOptions::default()
    };
    // Under a limit on concurrency, starts follow from the server's own speed.
    let starts = result
        .max_concurrency
        .map_or(&result.start_times[..], |_| &[]);
    let mut workload = Workload {
        max_concurrency: result.max_concurrency,
        ..Workload::default()
    };
    // Equal lengths keep a closed loop's clients in step, which multiplies their TTFT.
    let spread = if outputs.is_multiple_of(result.completed) {
        0.0
    } else {
        LENGTH_SPREAD
    };
    for (index, paced) in pacing.build(0)?.workload.requests.iter().enumerate() {
        let length = |recorded: &[u32], total: u64| {
            // Each pair of requests lies as far above the mean as below it.
            let share = random::share(total, index as u64 / 2);
            let factor = 1.0 + spread * if index % 2 == 0 { share } else { -share };
            let drawn = (factor * total as f64 / result.completed as f64).round() as u32;
            recorded
                .get(index)
                .copied()
                .unwrap_or(drawn)
                .min(MAX_TOKENS / 2)
        };
        let output = length(&result.output_lens, outputs);
        if output > 0 {
            let prompt = workload
                .corpus
                .append(Text::EMPTY, length(&result.input_lens, inputs));
            workload.push(
                starts
                    .get(index)
                    .map_or(paced.arrival, |&at| Nanos::from_secs(at)),
                prompt,
                output,
            );
        }
    }
    Ok(workload)
}
