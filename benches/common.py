"""What the benchmarks share: the workloads, the binaries, and timing a process."""

import argparse
import gzip
import json
import math
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOONCAKE = "traces/mooncake/conversation_trace.jsonl.gz"
LIMITS = "--max-num-seqs 256 --max-num-batched-tokens 8192"
TOKENS_PER_HASH_ID = 512
# The standard deviation of the logarithm of a length.
SIGMA = 0.5


@dataclass
class Workload:
    """Synthetic requests, or the Mooncake trace if there are none."""

    replicas: int
    requests: int = 0
    requests_per_s: float = 0


WORKLOADS = {
    "W1": Workload(replicas=1, requests=20_000, requests_per_s=10),
    "W2": Workload(replicas=1, requests=200_000, requests_per_s=10),
    "W3": Workload(replicas=8),
    "W4": Workload(replicas=64, requests=100_000, requests_per_s=640),
}


def draw_length(rng: random.Random, mean: int, shortest: int, longest: int) -> int:
    drawn = rng.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA)
    return max(shortest, min(longest, round(drawn)))


def synthetic(count: int, rate: float) -> Iterator[str]:
    """Mooncake-format lines with Poisson arrivals and no shared prefixes."""
    rng = random.Random(1)
    seconds = 0.0
    next_id = 0
    for _ in range(count):
        seconds += rng.expovariate(rate)
        prompt = draw_length(rng, mean=1000, shortest=16, longest=7000)
        output = draw_length(rng, mean=250, shortest=2, longest=1100)
        ids = range(next_id, next_id + math.ceil(prompt / TOKENS_PER_HASH_ID))
        next_id = ids.stop
        row = {"timestamp": round(seconds * 1000), "input_length": prompt, "output_length": output}
        yield json.dumps(row | {"hash_ids": list(ids)}) + "\n"


def write_trace(name: str, folder: str) -> Path:
    workload = WORKLOADS[name]
    trace = Path(folder, f"{name}.jsonl")
    if workload.requests:
        with trace.open("w") as file:
            file.writelines(synthetic(workload.requests, workload.requests_per_s))
    else:
        trace.write_bytes(gzip.decompress(Path(os.environ["DRYSERVE_DATA"], MOONCAKE).read_bytes()))
    return trace


def build(folder: Path, name: str) -> Path:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=folder, check=True)
    return folder / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / name


def binary(path: str) -> Path:
    return Path(path).resolve()


def new_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=5, help="of each command (default: 5)")
    parser.add_argument("--dryserve", type=binary, help="a built binary (default: build one)")
    return parser


@dataclass
class Cost:
    """What a process took, and the JSON that it printed."""

    cpu_s: float
    wall_s: float
    peak_bytes: int
    output: dict


def measure(command: list[str | Path]) -> Cost:
    with tempfile.TemporaryFile() as out:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=out)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        if process.returncode != 0:
            raise SystemExit(f"this failed: {' '.join(map(str, command))}")
        out.seek(0)
        return Cost(usage.ru_utime + usage.ru_stime, wall_s, 1024 * usage.ru_maxrss, json.load(out))


def best_of(commands: list[list[str | Path]], runs: int, by: str = "cpu_s") -> list[Cost]:
    """The best of several runs of each command. They take turns, so that noise hits all alike."""
    rounds = [[measure(command) for command in commands] for _ in range(runs)]
    return [min(costs, key=lambda cost: getattr(cost, by)) for costs in zip(*rounds, strict=True)]
