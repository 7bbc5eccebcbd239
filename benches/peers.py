#!/usr/bin/env python3
"""Time dryserve beside inference-lab's engine on the workloads W1 to W4.

Each figure is the least CPU time of a whole process over several runs, which take turns.
"""

import argparse
import gzip
import json
import math
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEER = ROOT / "benches" / "peer"
MOONCAKE = "traces/mooncake/conversation_trace.jsonl.gz"
TOKENS_PER_HASH_ID = 512
SIGMA = 0.5

# name: (requests, requests a second, replicas). W3 is the Mooncake trace.
WORKLOADS = {
    "W1": (20_000, 10, 1),
    "W2": (200_000, 10, 1),
    "W3": (0, 0, 8),
    "W4": (100_000, 640, 64),
}


def length(rng: random.Random, mean: int, least: int, most: int) -> int:
    drawn = rng.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA)
    return max(least, min(most, round(drawn)))


def synthetic(count: int, rate: float) -> Iterator[str]:
    """Mooncake-format lines with Poisson arrivals and no shared prefixes."""
    rng = random.Random(1)
    seconds, next_id = 0.0, 0
    for _ in range(count):
        seconds += rng.expovariate(rate)
        prompt, output = length(rng, 1000, 16, 7000), length(rng, 250, 2, 1100)
        ids = range(next_id, next_id + math.ceil(prompt / TOKENS_PER_HASH_ID))
        next_id = ids.stop
        row = {"timestamp": round(seconds * 1000), "input_length": prompt, "output_length": output}
        yield json.dumps(row | {"hash_ids": list(ids)}) + "\n"


def build(folder: Path, name: str) -> Path:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=folder, check=True)
    return folder / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / name


def measure(command: list[str | Path]) -> tuple[float, int]:
    """The CPU seconds of a process, and the output tokens that it says it simulated."""
    with tempfile.TemporaryFile() as out:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out).pid, 0)
        if status != 0:
            raise SystemExit(f"{command[0]} failed")
        out.seek(0)
        return usage.ru_utime + usage.ru_stime, json.load(out)["total_output_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", action="append", help="may repeat (default: vllm)")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--dryserve", type=Path, help="a built binary (default: build one)")
    parser.add_argument("--peer", type=Path, help="the same for benches/peer")
    args = parser.parse_args()
    if "DRYSERVE_DATA" not in os.environ:
        parser.error(f"W3 is $DRYSERVE_DATA/{MOONCAKE}; set DRYSERVE_DATA")
    policies = args.policy or ["vllm"]
    ours = args.dryserve or build(ROOT, "dryserve")
    peer = args.peer or build(PEER, "inference-lab-replay")

    print("| Workload | inference-lab |", " | ".join(f"`{p}`" for p in policies), "|")
    print("|---|--:|" + "--:|" * len(policies))
    with tempfile.TemporaryDirectory() as folder:
        trace, deployment = Path(folder, "trace.jsonl"), Path(folder, "deployment.toml")
        for name, (count, rate, replicas) in WORKLOADS.items():
            if count:
                trace.write_text("".join(synthetic(count, rate)))
            else:
                packed = Path(os.environ["DRYSERVE_DATA"], MOONCAKE).read_bytes()
                trace.write_bytes(gzip.decompress(packed))
            hardware = (PEER / "deployment.toml").read_text()
            deployment.write_text(f"{hardware}replicas = {replicas}\n")
            prefixes = [] if count else ["--prefixes"]
            commands = [[peer, deployment, PEER / "workload.toml", trace, *prefixes]]
            limits = f"--replicas {replicas} --max-num-seqs 256 --max-num-batched-tokens 8192"
            for policy in policies:
                run = [ours, "run", "--json", "--trace", trace, "--policy", policy]
                commands.append([*run, *limits.split()])
            rounds = [[measure(command) for command in commands] for _ in range(args.runs)]
            if len({tokens for results in rounds for _, tokens in results}) > 1:
                raise SystemExit(f"{name}: the simulators did not do the same work")
            theirs, *seconds = (min(results)[0] for results in zip(*rounds, strict=True))
            cells = (f"{1000 * s:,.0f} ms ({theirs / s:.1f}x)" for s in seconds)
            print(f"| {name} | {1000 * theirs:,.0f} ms |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
