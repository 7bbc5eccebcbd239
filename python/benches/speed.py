"""Times the Python package: a run beside the command line, and policies beside vLLM's scheduler.

usage: python speed.py run DRYSERVE_BINARY TRACE
       python speed.py policies

Each figure is the least CPU time of several tries.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dryserve

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from policies import ByHand, FirstCome

STEPS = 1000


def own_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def child_seconds(command: list[str]) -> float:
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime


def run(binary: str, trace: str) -> None:
    command = [binary, "run", "--json", "--trace", trace, "--max-num-seqs", "256"]
    function = partial(dryserve.run, trace=trace, max_num_seqs=256)
    if function() != json.loads(subprocess.check_output(command)):
        raise SystemExit("the binary and the package give different answers")
    tries = [(child_seconds(command), own_seconds(function)) for _ in range(30)]
    theirs, ours = map(min, zip(*tries, strict=True))
    print(f"command {theirs * 1e3:.1f} ms, dryserve.run {ours * 1e3:.1f} ms: {ours / theirs:.2f}")


def timed_scheduler(spent: list[float]) -> type:
    """vLLM's scheduler, adding up the time in its own two methods and in nothing of ours."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            start = time.thread_time()
            result = method(*args)
            spent.append(time.thread_time() - start)
            return result

        return call

    names = ("schedule", "update_from_output")
    return type("Timed", (AsyncScheduler,), {n: timed(getattr(AsyncScheduler, n)) for n in names})


def policies() -> None:
    spent: list[float] = []
    vllm = timed_scheduler(spent)
    for batch in (1, 32, 256):
        load = {"num_prompts": batch, "random_input_len": 512, "random_output_len": STEPS}
        decode = partial(dryserve.run, **load, check=False)
        steps = decode()["steps"]
        best = float("inf")
        for _ in range(3):
            spent.clear()
            decode(policy=vllm)
            best = min(best, sum(spent))
        print(f"batch {batch}: vLLM {steps / best:,.0f} steps/s", end="")
        for policy in (FirstCome, ByHand):
            seconds = min(own_seconds(partial(decode, policy=policy)) for _ in range(10))
            print(f", {policy.__name__} {steps / seconds:,.0f} ({best / seconds:.0f}x)", end="")
        print()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run", binary, trace]:
            run(binary, trace)
        case ["policies"]:
            policies()
        case _:
            raise SystemExit(__doc__)
