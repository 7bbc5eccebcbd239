"""Sweeps and plans on a cluster of this machine alone."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

import dryserve
from policies import FirstCome

LOAD = {"num_prompts": 200, "request_rate": 20}


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray then binds to loopback, and does not look for this machine's outside address.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        import ray

        # Even with the dashboard and usage reports off, this process would ask the clouds'
        # metadata services where it runs. Tasks do not need it.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        with pytest.raises(dryserve.InputError, match=r"ray\.init"):
            dryserve.sweep(executor="ray")
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield
        finally:
            ray.shutdown()


pytestmark = pytest.mark.usefixtures("cluster")


def files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sweep", {**LOAD, "policy": ["vllm", "sglang"], "vary": "replicas=1:3", "repeats": 2}),
        ("sweep", {"trace": "trace.csv", "vary": "max_num_seqs=1,2"}),
        ("plan", {**LOAD, "request_rate": 80, "slo": "p99_ttft_ms=300", "policy": "vllm"}),
    ],
)
def test_ray_gives_the_same_bytes(name, keys):
    Path("trace.csv").write_text("arrival_s,input_tokens,output_tokens\n0,100,5\n0,70,9\n")
    getattr(dryserve, name)(**keys, out="local")
    getattr(dryserve, name)(**keys, out="ray", executor="ray")
    assert files("ray") == files("local")


@pytest.mark.parametrize(
    ("name", "keys"),
    [("sweep", {"vary": "max_num_seqs=4:32:x2"}), ("plan", {"slo": "p99_ttft_ms=300"})],
)
def test_a_worker_that_dies_midway_changes_nothing(name, keys, tmp_path):
    driver, grave = os.getpid(), tmp_path / "killed"

    class Mortal(FirstCome):
        def add(self, request):
            if request.id == 100 and os.getpid() != driver and not grave.exists():
                grave.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            super().add(request)

    getattr(dryserve, name)(**LOAD, **keys, policy=Mortal, out="local")
    getattr(dryserve, name)(**LOAD, **keys, policy=Mortal, out="ray", executor="ray")
    assert grave.exists()
    assert files("ray") == files("local")


def test_a_workers_exception_arrives_with_its_traceback():
    class Raises(FirstCome):
        def schedule(self, step):
            raise LookupError("mine")

    with pytest.raises(LookupError, match=r"(?s)in schedule.*mine"):
        dryserve.sweep(**LOAD, policy=Raises, executor="ray")


def test_a_worker_refuses_another_file_of_the_same_name():
    from dryserve._ray import Study, run_job

    Path("trace.csv").write_text("changed")
    with pytest.raises(dryserve.InputError, match="differs on a node"):
        run_job(Study("id", dryserve.__version__, os.getcwd(), []), {"trace.csv": "0" * 64}, "{}")
