import csv
import json
import math
import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest

import dryserve
from policies import FirstCome

LOAD = {"num_prompts": 200, "request_rate": 20}
FLAGS = "--num-prompts 200 --request-rate 20"
TRACE = "arrival_s,input_tokens,output_tokens\n0,100,5\n0.5,200000,5\n1,50,1\n"


@pytest.mark.parametrize(
    ("name", "keys", "flags"),
    [
        ("run", {**LOAD, "enable_prefix_caching": False}, f"{FLAGS} --no-enable-prefix-caching"),
        ("run", {"num_prompts": np.int64(9), "request_rate": math.inf}, "--num-prompts 9"),
        ("run", {**LOAD, "class_": "name=a", "gpu": None}, f"{FLAGS} --class name=a"),
        ("compare", {**LOAD, "price": {"h100": 2.5}}, f"{FLAGS} --price h100=2.5"),
        ("sweep", {**LOAD, "vary": {"replicas": range(1, 3)}}, f"{FLAGS} --vary replicas=1:2"),
        (
            "plan",
            {**LOAD, "slo": {"p99_ttft_ms": 500}, "gpu": ["h100", "h200"], "policy": "vllm"},
            f"{FLAGS} --slo p99_ttft_ms=500 --gpu h100,h200 --policy vllm",
        ),
        ("check", {"policy": "sglang", "cases": 200}, "--policy sglang --cases 200"),
        ("inspect", {"trace": Path("trace.csv")}, "trace.csv"),
    ],
)
def test_a_function_gives_the_commands_bytes(command, name, keys, flags):
    Path("trace.csv").write_text(TRACE)
    result = getattr(dryserve, name)(**keys)
    assert os.listdir() == ["trace.csv"]
    assert result.ok
    assert result.json == command(f"{name} --json {flags}").stdout
    assert len(pd.DataFrame(result.table)) == len(pl.DataFrame(result.table)) > 0


CASE = {
    "config": {"num_blocks": 20, "block_size": 4, "max_model_len": 64},
    "requests": [
        {
            "id": 0,
            "arrival_step": 0,
            "prompt": [[1, 9]],
            "prompt_len": 9,
            "output_len": 3,
            "max_tokens": 3,
        }
    ],
}
POINTS = """id,engine,gpu,model,tp,load,concurrency,num_requests,input_len,output_len
one,vllm,H100-SXM,meta-llama/Llama-3.1-8B,1,closed,4,12,500,40
"""
TIMINGS = "kernel,dtype,tokens,n,k,time_us\n" + "".join(
    f"gemm,bf16,{tokens},{n},4096,{15 + tokens * n * 1e-5}\n"
    for tokens in (1, 16, 256, 1024, 4096)
    for n in (4096, 8192, 14336)
)


def files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("name", "arguments", "keys", "flags"),
    [
        ("run", [], {**LOAD, "emit": ["perfetto"]}, f"{FLAGS} --emit perfetto"),
        ("compare", [], {**LOAD, "against": "bench.json"}, f"{FLAGS} --against bench.json"),
        ("sweep", [], {**LOAD, "vary": "replicas=1:2"}, f"{FLAGS} --vary replicas=1:2"),
        ("replay", ["case.json"], {"policy": "sjf"}, "case.json --policy sjf"),
        ("inspect", ["bench.json"], {}, "bench.json"),
        ("validate", ["points.csv"], {}, "points.csv"),
        ("calibrate", [], {"gpu": "h100", "timings": "t.csv"}, "--gpu h100 --timings t.csv"),
        ("policies", ["sglang"], {"gpu": "a100"}, "sglang --gpu a100"),
    ],
)
def test_a_function_writes_the_commands_folder(command, name, arguments, keys, flags):
    Path("case.json").write_text(json.dumps(CASE))
    Path("points.csv").write_text(POINTS)
    Path("t.csv").write_text(TIMINGS)
    dryserve.run(**LOAD, emit="bench-json=bench.json")
    result = getattr(dryserve, name)(*arguments, **keys, out="out")
    ours = files("out")
    shutil.rmtree("out")
    assert str(result) == command(f"{name} {flags} --out out").stdout
    assert ours == files("out")
    assert ours["results.json"].decode() == result.json
    assert result.html == (ours["report.html"].decode() if "report.html" in ours else None)
    assert len(pd.DataFrame(result.table)) == len(pl.DataFrame(result.table)) > 0


def test_saving_later_writes_what_out_would_have():
    dryserve.compare(**LOAD, out="at_once")
    comparison = dryserve.compare(**LOAD)
    comparison.save("later")
    assert files("later") == files("at_once")
    comparison.runs[2].save("one")
    assert dryserve.run("one/scenario.toml").json == comparison.runs[2].json


def test_keywords_replace_a_scenario_files_keys():
    Path("s.toml").write_text('num_prompts = 5\nrandom_output_len = 3\npolicy = ["sjf", "fair"]')
    run = dryserve.run("s.toml", num_prompts=7, policy="sglang")
    assert (run["policy"], run["total_output_tokens"]) == ("sglang", 21)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_promts": 5}, "num_prompts"),
        ({"num_prompts": -1}, "num-prompts"),
        ({"model": ["a", "b"]}, "one value"),
        ({"policy": "vlm"}, "vllm"),
        ({"policy": dict}, "must subclass"),
        ({"policy": dryserve.Policy}, "must define add, remove, schedule"),
        ({"policy": "nowhere.Mine"}, "cannot be imported"),
        ({"policy": FirstCome, "jobs": 2}, "one thread"),
        ({"trace": "missing.csv"}, "missing.csv"),
        ({"trace": pd.DataFrame()}, "a file's name"),
    ],
)
def test_bad_input_names_the_cause(keys, words):
    with pytest.raises(dryserve.InputError, match=words):
        dryserve.run(**keys)


def test_a_missed_target_is_an_answer():
    assert not dryserve.run(**LOAD, slo="p99_ttft_ms=0.001")


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_tables_add_up_to_the_summary(frame):
    run = dryserve.run(**LOAD, replicas=2)
    requests, steps = frame(run.requests), frame(run.steps)
    assert requests["ttft_ms"].mean() == pytest.approx(run["mean_ttft_ms"])
    assert len(steps) == run["steps"]
    assert steps["context_tokens"].sum() == run["total_input_tokens"]
    in_context = (steps["duration_ms"] * (steps["context_tokens"] > 0)).sum()
    assert in_context / steps["duration_ms"].sum() == pytest.approx(run["ctx_phase_ratio"])


def test_files_and_requests_are_the_commands(command):
    Path("trace.csv").write_text(TRACE)
    run = dryserve.run(trace="trace.csv", out="ours")
    command("run --trace trace.csv --out theirs")
    assert {"report.html", "results.json"} < set(os.listdir("ours"))
    for file in Path("ours").glob("[!.]*"):
        assert file.read_bytes() == Path("theirs", file.name).read_bytes()
    with open("theirs/requests.csv") as file:
        assert list(run.requests) == next(csv.reader(file))
    assert run.requests["outcome"][1] == "rejected"
    assert pl.DataFrame(run.requests)["ttft_ms"].is_null().to_list() == [False, True, False]


def test_saving_spares_other_files():
    Path("report.html").write_text("mine")
    with pytest.raises(dryserve.InputError, match="did not write it"):
        dryserve.run(**LOAD).save(".")
    with pytest.raises(dryserve.InputError, match="did not write it"):
        dryserve.check(cases=10**10, out=".")
    assert Path("report.html").read_text() == "mine"


def test_a_notebook_gets_plots_and_escaped_text():
    result = dryserve.compare(**LOAD, class_=["name=<b>", "name=c"])
    assert [run["policy"] for run in result.runs] == ["vllm", "trtllm", "sglang"]
    page = result._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert page.count("<img") == len(result.plots) > 2
    for plot in result.plots.values():
        assert ElementTree.fromstring(plot._repr_svg_()).tag.endswith("svg")


def completed(count):
    return dryserve.compare(num_prompts=count)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_works_after_a_call():
    completed(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(completed, [5]).get(60)["runs"][0]["completed"] == 5


class Spins(FirstCome):
    def schedule(self, step):
        while True:
            pass


ENDLESS = {
    "num_prompts": 1_000_000,
    "random_output_len": 3000,
    "max_num_seqs": 1,
    "policy": "padded",
}


@pytest.fixture
def ctrl_c_raises():
    """Turns Ctrl-C on, since Python ignores it when a shell starts the tests in the background."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("run", ENDLESS),
        ("sweep", {**ENDLESS, "vary": "replicas=1:9"}),
        ("check", {"cases": 10**10}),
        ("run", {"policy": Spins}),
        ("check", {"policy": Spins}),
    ],
)
def test_ctrl_c_stops_the_work(name, keys):
    # The timer's thread can only send the signal if the GIL is free.
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(dryserve, name)(**keys)
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.005:
            return
    pytest.fail("it goes on in the background")


def test_the_command_has_exit_statuses_and_completions(command):
    assert command("--version").stdout.split() == ["dryserve", dryserve.__version__]
    assert command("run --json --num-prompts 5 --slo p99_ttft_ms=0.001").returncode == 1
    assert command("run --policy nowhere.Mine").returncode == 2
    assert "--max-num-seqs" in command("completions bash").stdout


def test_the_command_takes_a_class(command):
    done = command(f"run --json {FLAGS} --policy policies.FirstCome", cwd=Path(__file__).parent)
    assert done.stdout == dryserve.run(**LOAD, policy=FirstCome).json


@pytest.mark.skipif("DRYSERVE_DATA" not in os.environ, reason="needs DRYSERVE_DATA")
def test_a_published_trace():
    trace = Path(os.environ["DRYSERVE_DATA"], "traces/azure/AzureLLMInferenceTrace_code.csv.gz")
    ours, vllm = dryserve.compare(trace=trace, policy=[FirstCome, "vllm"]).runs
    assert ours["completed"] == dryserve.inspect(trace)["trace"]["requests"]
    assert ours.requests == vllm.requests
