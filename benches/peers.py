#!/usr/bin/env python3
"""Time dryserve beside inference-lab's engine on the workloads W1 to W4.

Each figure is the least CPU time of a whole process over several runs, which take turns.
"""

import os
import tempfile
from pathlib import Path

from common import (
    LIMITS,
    MOONCAKE,
    ROOT,
    WORKLOADS,
    best_of,
    binary,
    build,
    new_parser,
    write_trace,
)

PEER = ROOT / "benches" / "peer"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--policy", action="append", help="may repeat (default: the four engines)")
    parser.add_argument("--peer", type=binary, help="a built benches/peer (default: build it)")
    args = parser.parse_args()
    if "DRYSERVE_DATA" not in os.environ:
        parser.error(f"W3 is $DRYSERVE_DATA/{MOONCAKE}; set DRYSERVE_DATA")
    policies = args.policy or ["vllm", "trtllm", "sglang", "esurge"]
    ours = args.dryserve or build(ROOT, "dryserve")
    peer = args.peer or build(PEER, "inference-lab-replay")

    print("| Workload | inference-lab |", " | ".join(f"`{p}`" for p in policies), "|")
    print("|---|--:|" + "--:|" * len(policies))
    with tempfile.TemporaryDirectory() as folder:
        deployment = Path(folder, "deployment.toml")
        for name, workload in WORKLOADS.items():
            trace = write_trace(name, folder)
            hardware = (PEER / "deployment.toml").read_text()
            deployment.write_text(f"{hardware}replicas = {workload.replicas}\n")
            prefixes = [] if workload.requests else ["--prefixes"]
            run = [ours, "run", "--json", "--trace", trace, f"--replicas={workload.replicas}"]
            # The peer replays Mooncake's coarse times as they are.
            run.append("--trace-exact-times")
            commands = [[peer, deployment, PEER / "workload.toml", trace, *prefixes]]
            commands += [[*run, *LIMITS.split(), "--policy", policy] for policy in policies]
            costs = best_of(commands, args.runs)
            if len({cost.output["total_output_tokens"] for cost in costs}) > 1:
                raise SystemExit(f"{name}: the simulators did not do the same work")
            theirs, *seconds = (cost.cpu_s for cost in costs)
            cells = (f"{1000 * s:,.0f} ms ({theirs / s:.1f}x)" for s in seconds)
            print(f"| {name} | {1000 * theirs:,.0f} ms |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
