"""What is saved of a Python policy runs again in another process."""

import json
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import dryserve
from policies import FirstCome

Command = Callable[..., subprocess.CompletedProcess[str]]

LOAD = {"num_prompts": 30, "request_rate": 10, "random_output_len": 10}
FLAGS = "--num-prompts 30 --request-rate 10 --random-output-len 10"
CLASSES = """

class Boasts(FirstCome):
    promises = ("never-preempts",)
"""


@pytest.fixture(autouse=True)
def module_in_the_working_folder(in_empty_folder: None) -> Iterator[None]:
    source = Path(__file__).with_name("policies.py").read_text()
    Path("mine.py").write_text(source + CLASSES)
    yield
    sys.modules.pop("mine", None)


def output(done: subprocess.CompletedProcess[str]) -> str:
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "line",
    [
        "run --policy mine.FirstCome:max_num_seqs=4",
        "run --prefill-replicas 1 --prefill-policy mine.FirstCome",
        "compare --policy vllm --policy mine.ByHand",
        "sweep --vary policy=vllm,mine.FirstCome",
        "sweep --prefill-replicas 1 --vary prefill_policy=vllm,mine.FirstCome",
    ],
)
def test_a_scenario_runs_again_from_any_folder(command: Command, line: str) -> None:
    name = line.split()[0]
    first = output(command(f"{line} {FLAGS} --json --out out"))
    assert output(command(f"{name} scenario.toml --json", cwd="out")) == first
    assert getattr(dryserve, name)("out/scenario.toml").json == first


def test_a_class_is_saved_by_its_module(command: Command) -> None:
    run = dryserve.run(**LOAD, prefill_replicas=1, prefill_policy=FirstCome, policy=FirstCome)
    run.save("out")
    saved = tomllib.loads(Path("out/scenario.toml").read_text())
    assert saved["prefill_policy"].endswith("/policies.FirstCome")
    assert output(command("run out/scenario.toml --json")) == run.json


def test_a_class_of_a_script_is_saved_by_the_scripts_name(command: Command) -> None:
    main = """
if __name__ == "__main__":
    dryserve.run(num_prompts=5, policy=ByHand, out="out")
    dryserve.run("out/scenario.toml")
    assert "mine" not in __import__("sys").modules
"""
    Path("mine.py").write_text(Path("mine.py").read_text() + main)
    subprocess.run([sys.executable, "mine.py"], check=True)
    again = output(command("run out/scenario.toml --json"))
    assert again == Path("out/results.json").read_text()


def test_a_plans_reproduce_line_and_scenario_work(command: Command) -> None:
    fleet = "--policy mine.FirstCome --tp 1 --pools 1 --max-gpus 2 --max-num-seqs 64"
    text = output(command(f"plan {fleet} {FLAGS} --out plan"))
    line = text.partition("Reproduce: dryserve ")[2].splitlines()[0]
    by_line = json.loads(output(command(" ".join(shlex.split(line)) + " --json")))
    by_file = json.loads(output(command("run plan/scenario.toml --json")))
    assert by_line["policy"].startswith("FirstCome")
    assert by_line["mean_ttft_ms"] == by_file["mean_ttft_ms"]


def test_a_failing_case_replays(command: Command) -> None:
    failure = command("check --policy mine.Boasts").stdout
    line = failure.partition("To see all its steps: dryserve ")[2]
    steps = [json.loads(step) for step in output(command(line)).splitlines()]
    assert any(step.get("preempted") for step in steps)
    case = line.split()[1]
    assert "never-preempts" in command(f"check --case {case}").stdout


def test_an_exception_on_import_keeps_its_traceback(command: Command) -> None:
    Path("broken.py").write_text("1 / 0")
    done = command("run --policy broken.Mine")
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr and "broken.py" in done.stderr


def test_targets_reach_a_policy() -> None:
    seen: set[Any] = set()

    class Looks(FirstCome):
        def __init__(self, engine: dryserve.Engine) -> None:
            super().__init__(engine)
            seen.add(("engine", engine.ttft_target, engine.tpot_target))

        def add(self, request: dryserve.Sequence) -> None:
            super().add(request)
            seen.add(("request", request.ttft_target, request.tpot_target))

    classes = ["name=paid,ttft_ms=250", "name=free"]
    dryserve.run(**LOAD, policy=Looks, class_=classes, slo={"p99_ttft_ms": 2000})
    assert seen == {("engine", 2.0, None), ("request", 0.25, None), ("request", 2.0, None)}


def test_a_sweep_resumes_unless_its_policy_was_edited(command: Command) -> None:
    stops = """

class Stops(FirstCome):
    def __init__(self, engine):
        super().__init__(engine)
        if engine.max_num_seqs == 3 and __import__("os").path.exists("stop"):
            raise KeyboardInterrupt
"""
    Path("mine.py").write_text(Path("mine.py").read_text() + stops)
    keys = {**LOAD, "vary": "max_num_seqs=1:3", "policy": f"{Path.cwd()}/mine.Stops"}

    def interrupted_sweep(out: str) -> None:
        Path("stop").touch()
        with pytest.raises(KeyboardInterrupt):
            dryserve.sweep(**keys, out=out)
        Path("stop").unlink()

    interrupted_sweep("same")
    resumed = dryserve.sweep(**keys, out="same")
    assert resumed.messages == ["Resumed: 2 runs were done already."]
    assert resumed.json == dryserve.sweep(**keys).json
    assert not Path("same/unfinished-sweep.jsonl").exists()

    interrupted_sweep("edited")
    Path("mine.py").write_text(Path("mine.py").read_text() + "# An edit.\n")
    assert dryserve.sweep(**keys, out="edited").messages == []
