"""Draws random plans, and tries each winner on load that its search did not see.

    DRYSERVE_DATA=... python3 benches/plans.py target/release/dryserve [--plans 40] [PLAN_FLAGS]

A winner on synthetic load must hold on ten long runs with fresh seeds, and one on a trace must hold
on all of that trace. The exit status is 1 if any does not.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FRESH_SEEDS = range(1001, 1011)
LONG_RUN_REQUESTS = 30_000
LONG_RUN_SECONDS = 1200
# Each model, with the highest rate that is drawn for it.
MODELS = {
    "llama-3.1-8b": 80,
    "qwen3-32b": 25,
    "qwen3-30b-a3b": 50,
    "llama-3.1-70b": 15,
    "gpt-oss-120b": 40,
}
GPUS = ["h100", "h200", "b200", "a100"]
TRACES = [
    "traces/azure/AzureLLMInferenceTrace_conv.csv.gz",
    "traces/azure/AzureLLMInferenceTrace_code.csv.gz",
    "traces/tracelab/multi_session_large.csv",
]
TRACE_SHARE = 0.25

Json = dict[str, Any]


@dataclass
class Question:
    flags: list[str]
    rate: float
    limits_ms: dict[str, int]
    is_trace: bool


def draw(rng: random.Random) -> Question:
    model = rng.choice(list(MODELS))
    rate = round(MODELS[model] * rng.uniform(0.1, 1.0), 1)
    flags = ["--model", model, "--gpu", rng.choice(GPUS), "--request-rate", str(rate)]
    is_trace = rng.random() < TRACE_SHARE
    if is_trace:
        flags += ["--trace", str(Path(os.environ["DRYSERVE_DATA"], rng.choice(TRACES)))]
    else:
        flags += ["--random-input-len", str(rng.choice([200, 1000, 3000, 6000]))]
        flags += ["--random-output-len", str(rng.choice([30, 150, 400, 1000]))]
        flags += ["--random-range-ratio", str(rng.choice([0, 0.5, 0.8]))]
        flags += ["--burstiness", str(rng.choice([0.3, 0.5, 1, 1]))]
        flags += rng.choice([[], [], ["--num-prompts", "200"], ["--num-prompts", "2000"]])
    limits_ms = {f"{rng.choice(['p99', 'p99', 'p90'])}_ttft_ms": rng.choice([1500, 3000, 30_000])}
    if rng.random() < 0.75:
        limits_ms["p99_tpot_ms"] = rng.choice([40, 60, 100])
    for key, limit_ms in limits_ms.items():
        flags += ["--slo", f"{key}={limit_ms}"]
    return Question(flags, rate, limits_ms, is_trace)


def call(binary: Path, command: str, flags: list[str]) -> Json:
    done = subprocess.run([binary, command, "--json", *flags], capture_output=True, text=True)
    if done.returncode > 1:
        raise SystemExit(f"dryserve {command} {' '.join(flags)}\n{done.stderr}")
    document: Json = json.loads(done.stdout)
    return document


def holds(question: Question, run: Json) -> bool:
    """Takes dryserve's own verdict, and also reads the figures, in case that verdict is wrong."""
    within_limits = all(run[key] <= limit_ms for key, limit_ms in question.limits_ms.items())
    return run["meets_targets"] and within_limits and not run["overloaded"] and not run["rejected"]


def count_held(binary: Path, question: Question, fleet: Json) -> tuple[int, int]:
    """On how many fresh runs the fleet holds, and out of how many."""
    if question.is_trace:
        trials: list[list[str]] = [[]]
    else:
        requests = max(LONG_RUN_REQUESTS, round(question.rate * LONG_RUN_SECONDS))
        trials = [["--num-prompts", str(requests), "--seed", str(seed)] for seed in FRESH_SEEDS]
    runs = [call(binary, "run", fleet["run_args"] + trial) for trial in trials]
    return sum(holds(question, run) for run in runs), len(runs)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--plans", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    args, plan_flags = parser.parse_known_args()

    ratios: list[float] = []
    times_s: list[float] = []
    winners_held = 0
    bare_held = 0
    for seed in range(args.first_seed, args.first_seed + args.plans):
        question = draw(random.Random(seed))
        started_s = cpu_seconds()
        plan = call(args.binary, "plan", question.flags + plan_flags)
        times_s.append(cpu_seconds() - started_s)
        best = plan["best"]
        bare = plan["bare_minimum"]
        if best is None:
            print(f"{seed}: {' '.join(question.flags)}\n    {plan['answer']}", flush=True)
            continue
        held, runs = count_held(args.binary, question, best)
        held_bare = held if bare == best else count_held(args.binary, question, bare)[0]
        winners_held += held == runs
        bare_held += held_bare == runs
        ratios.append(best["gpus"] / bare["gpus"])
        print(
            f"{seed}: {' '.join(question.flags)}\n    {best['gpus']} GPUs hold on {held} of {runs};"
            f" the bare {bare['gpus']} on {held_bare}; {times_s[-1]:.1f} CPU s",
            flush=True,
        )

    print(f"{len(ratios)} of {args.plans} plans have a winner.")
    print(f"{winners_held} winners hold on every fresh run, and so do {bare_held} bare minimums.")
    print(
        f"Winner over bare minimum: median {statistics.median(ratios):.2f},"
        f" mean {statistics.mean(ratios):.2f}, most {max(ratios):.2f}."
    )
    print(f"CPU seconds a plan: median {statistics.median(times_s):.1f}, most {max(times_s):.1f}.")
    return int(winners_held < len(ratios))


if __name__ == "__main__":
    raise SystemExit(main())
