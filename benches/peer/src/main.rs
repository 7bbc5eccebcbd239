//! Replays a Mooncake trace through inference-lab's engine, whose own command line reads no traces.
//!
//! `inference-lab-replay DEPLOYMENT.toml WORKLOAD.toml TRACE.jsonl [--prefixes]`

use std::{env, error::Error, fs::File, io::BufReader};

use inference_lab::config::{ModelConfig, WorkloadConfig};
use inference_lab::request::Request;
use inference_lab::simulation::{Engine, Topology};

const BLOCK_TOKENS: usize = 16;
const BLOCKS_PER_HASH_ID: usize = 512 / BLOCK_TOKENS;

#[derive(serde::Deserialize)]
struct MooncakeRequest {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
}

impl MooncakeRequest {
    fn seconds(&self) -> f64 {
        self.timestamp / 1e3
    }

    /// Mooncake ids already stand for the whole prefix, so an id and an offset name a block.
    fn block_hashes(&self) -> Vec<u64> {
        (0..self.input_length as usize / BLOCK_TOKENS)
            .map(|block| {
                let name = self.hash_ids[block / BLOCKS_PER_HASH_ID] * BLOCKS_PER_HASH_ID as u64
                    + (block % BLOCKS_PER_HASH_ID) as u64;
                (name + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            })
            .collect()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [deployment, workload, trace, flags @ ..] = args.as_slice() else {
        return Err("usage: DEPLOYMENT.toml WORKLOAD.toml TRACE.jsonl [--prefixes]".into());
    };
    let prefixes = flags.iter().any(|flag| flag == "--prefixes");
    let config = ModelConfig::from_file(deployment)?
        .deployment(None)?
        .with_workload(WorkloadConfig::from_file(workload)?);
    let topology = Topology::aggregated(
        config.cluster(),
        config.model.clone(),
        config.scheduler.clone(),
    )?;
    let mut engine = Engine::new(topology.with_routers(&config.router, config.decode_router()));

    let mut rows = serde_json::Deserializer::from_reader(BufReader::new(File::open(trace)?))
        .into_iter::<MooncakeRequest>()
        .map(|row| row.expect("a Mooncake row"))
        .enumerate()
        .peekable();
    let mut completed = 0u64;
    let mut output_tokens = 0u64;
    let mut ttft_sum = 0.0;
    loop {
        let next_event = engine.next_event_time();
        if let Some((id, row)) =
            rows.next_if(|(_, row)| next_event.is_none_or(|at| row.seconds() <= at))
        {
            let mut request = Request::new(
                id.to_string(),
                0,
                row.seconds(),
                row.input_length,
                row.output_length,
            );
            if prefixes {
                request.prompt_block_hashes = row.block_hashes();
            }
            engine.submit(request);
        } else if next_event.is_some() {
            for done in &engine.step()?.completions {
                completed += 1;
                output_tokens += u64::from(done.num_output_tokens);
                ttft_sum += done.ttft();
            }
        } else {
            break;
        }
    }
    let mean_ttft_ms = ttft_sum / completed as f64 * 1e3;
    println!(
        r#"{{"completed":{completed},"total_output_tokens":{output_tokens},"mean_ttft_ms":{mean_ttft_ms}}}"#
    );
    Ok(())
}
