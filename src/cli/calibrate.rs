//! `dryserve calibrate`.

use std::path::PathBuf;
use std::sync::Arc;

use dryserve_cost::{DeploymentOptions, Model, Profile};
use dryserve_formats::read::read_bench_results;
use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_reports::{OutFile, PAGE_FILE, Page};
use dryserve_settings::Flags;
use serde_json::json;

use super::output::Common;
use super::{Answer, measure};
use crate::validate::{KernelFit, ServerFit, fit_kernels, fit_server, server_page, server_text};
use crate::{Error, FleetOptions, Scenario};

pub const EXAMPLES: &str = "Examples:
  dryserve calibrate --model llama-3.1-8b --out my-gpu
  dryserve calibrate --gpu h100 --timings timings.csv --out my-gpu
  dryserve calibrate --gpu h100 --model qwen3-32b --tp 2 --results bench-*.json --out my-server
  dryserve run --gpu my-server --model qwen3-32b --tp 2";

pub const PROFILE_FILE: &str = "profile.toml";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Tables of kernel timings on --gpu, as docs/profiles.md describes, or folders of published ones
    #[arg(long, value_name = "FILE", num_args = 1..)]
    timings: Vec<PathBuf>,
    /// Files of `vllm bench serve --save-result`, from the deployment that the other flags describe
    #[arg(long, value_name = "FILE", num_args = 1..)]
    results: Vec<PathBuf>,
    /// The engine that served --results, with its options [default: vllm]
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]", requires = "results")]
    policy: Option<PolicySpec>,
    /// The host memory in which that engine kept KV, for each rank
    #[arg(long, value_name = "GIB", requires = "results")]
    kv_offloading_size: Option<f64>,
    #[command(flatten)]
    checks: measure::Checks,
    #[command(flatten)]
    deployment: Flags<DeploymentOptions>,
    #[command(flatten)]
    engine: Flags<EngineOptions>,
    #[command(flatten)]
    common: Common,
}

pub fn calibrate(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    if args.timings.is_empty() && args.results.is_empty() {
        return measure::measure(&args.checks, &args.deployment, &args.engine, &args.common);
    }
    let gpu = check_inputs(args)?;
    let out = args
        .common
        .out_dir(args.timings.iter().chain(&args.results));
    if args.common.writes_files() {
        out.check([PROFILE_FILE, PAGE_FILE])?;
    }
    let base = Profile::find(gpu)?;
    let kernels = (!args.timings.is_empty())
        .then(|| fit_kernels(&base.gpu, &args.timings))
        .transpose()?;
    let base = kernels
        .as_ref()
        .map_or(base, |fit| Arc::new(fit.profile.clone()));
    let server = (!args.results.is_empty())
        .then(|| fit_results(args, base.clone(), registry))
        .transpose()?;
    let profile = server.as_ref().map_or(&*base, |fit| &fit.profile);

    let mut page = Page::new(format!("A profile of {}", profile.gpu.name));
    let mut text: Vec<_> = kernels
        .iter()
        .map(|fit| KernelFit::table(fit).text())
        .collect();
    kernels.iter().try_for_each(|fit| fit.add_to(&mut page))?;
    if let Some(fit) = &server {
        server_page(fit, &mut page);
        text.push(server_text(fit));
    }
    if args.common.writes_files() {
        out.commit(
            &[
                page.files(),
                vec![OutFile::new(PROFILE_FILE, profile.to_toml())],
            ]
            .concat(),
            Vec::new(),
        )?;
        text.push(format!(
            "Report: {}\nUse it with: --gpu {}",
            out.path(PAGE_FILE).display(),
            out.path(PROFILE_FILE).display()
        ));
    }
    let document = || json!({"profile": profile, "server": server});
    args.common
        .print(document, || text.join("\n"))
        .map(|()| Answer::Yes)
}

/// The GPU, if the flags make sense together.
fn check_inputs(args: &Args) -> Result<&str, Error> {
    let gpu = &args.deployment.gpu;
    let only_gpu = DeploymentOptions {
        gpu: gpu.clone(),
        ..DeploymentOptions::default()
    };
    let describes_server = *args.deployment != only_gpu || !args.engine.given().is_empty();
    let problem = match (args.results.is_empty(), gpu) {
        (_, None) => {
            "name the GPU that was measured with --gpu: a built-in one, or a file with its data sheet"
        }
        (true, _) if describes_server => {
            "the model and scheduler flags describe the server of --results; leave them out, or give it"
        }
        (_, Some(gpu)) => return Ok(gpu),
    };
    Err(Error::Input(problem.to_owned()))
}

fn fit_results(
    args: &Args,
    profile: Arc<Profile>,
    registry: &Registry,
) -> Result<ServerFit, Error> {
    let mut results = Vec::new();
    for path in &args.results {
        let runs = read_bench_results(dryserve_studies::input::open(path)?)
            .map_err(|error| Error::file(path, error))?;
        let several = runs.len() > 1;
        let name = |number| match several {
            true => format!("{}, run {number}", path.display()),
            false => path.display().to_string(),
        };
        results.extend((1..).map(name).zip(runs));
    }
    let mut served: Vec<_> = results
        .iter()
        .filter_map(|(_, result)| result.model_id.clone())
        .collect();
    served.dedup();
    let model = match (&args.deployment.model, &served[..]) {
        (Some(model), _) | (None, [model]) => Some(model.clone()),
        _ => {
            return Err(Error::Input(
                "the results do not name one model; give it with --model".into(),
            ));
        }
    };
    let deployment = DeploymentOptions {
        model,
        ..args.deployment.0.clone()
    }
    .resolve_with(profile)?;
    let shape = |model: &Model| (model.layers, model.hidden, model.intermediate, model.vocab);
    let is_other = |id: &&String| {
        Model::named(id).is_some_and(|named| shape(&named) != shape(deployment.model()))
    };
    if let Some(id) = served.iter().find(is_other) {
        return Err(Error::Input(format!(
            "a result is of {id}, not of {}; correct --model or leave that result out",
            deployment.model().name
        )));
    }
    let policy = args
        .policy
        .clone()
        .unwrap_or_else(|| PolicySpec::new("vllm"));
    let fleet = FleetOptions {
        kv_offloading_size: args.kv_offloading_size,
        ..Default::default()
    };
    let scenario = Scenario {
        engine: args.engine.0.clone(),
        fleet,
        ..Scenario::default()
    };
    args.common
        .with_jobs(|| fit_server(&deployment, &policy, &scenario, registry, &results))
}
