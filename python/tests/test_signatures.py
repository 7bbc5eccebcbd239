"""The package's signatures and docstrings, as editors and `help()` see them."""

import ast
import inspect
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

import dryserve
from dryserve._generate.keywords import COMMANDS
from dryserve._generate.signatures import generated_modules

PACKAGE = Path(dryserve.__file__).parent
Command = Callable[..., subprocess.CompletedProcess[str]]


def test_the_generated_modules_are_up_to_date() -> None:
    for name, source in generated_modules().items():
        assert (PACKAGE / name).read_text() == source, "run `python -m dryserve._generate`"


def test_every_command_is_a_function(command: Command) -> None:
    listed = command("--help").stdout.partition("Commands:")[2].partition("Options:")[0]
    names = set(re.findall(r"^  (\w+)", listed, re.MULTILINE))
    assert names - {"completions", "help"} == {known.name for known in COMMANDS}


@pytest.mark.parametrize("name", [known.name for known in COMMANDS])
def test_every_flag_is_a_documented_keyword(command: Command, name: str) -> None:
    flags = re.findall(r"^ +(?:-\w, )?--([\w-]+)", command(f"{name} -h").stdout, re.MULTILINE)
    function = getattr(dryserve, name)
    keywords = {keyword.removesuffix("_") for keyword in inspect.signature(function).parameters}
    assert {flag.replace("-", "_") for flag in flags} - keywords == {"json", "help"}
    for keyword in inspect.signature(function).parameters:
        assert f"{keyword}: " in function.__doc__


def test_keys_may_be_spelled_as_in_a_scenario_file() -> None:
    run = dryserve.run(**{"Num-Prompts": 3}, tp=2)
    assert run.json == dryserve.run(num_prompts=3, tensor_parallel_size=2).json
    with pytest.raises(dryserve.InputError, match="twice"):
        dryserve.run(tp=2, tensor_parallel_size=2)


def test_mypy_accepts_good_calls_and_finds_bad_ones() -> None:
    lines = [
        "import dryserve",
        'dryserve.run(num_prompts=5, slo={"p99_ttft_ms": 500}, policy=dryserve.Policy).steps',
        'dryserve.compare(policy=["vllm", dryserve.using("sglang", page_size=16)]).runs',
        'dryserve.sweep(vary={"replicas": range(1, 5)}, executor="ray", max_model_len="8k")',
        'dryserve.run(num_prompts="many")',
        "dryserve.plan(num_promts=5)",
    ]
    Path("user.py").write_text("\n".join(lines))
    done = subprocess.run([sys.executable, "-m", "mypy", "user.py"], capture_output=True, text=True)
    assert re.findall(r"user\.py:(\d+): error", done.stdout) == ["5", "6"], done.stdout


def test_every_public_name_has_a_docstring() -> None:
    for name in dryserve.__all__:
        value = getattr(dryserve, name)
        assert value.__doc__, name
        for member_name, member in vars(value).items():
            assert member_name.startswith("_") or member.__doc__, f"{name}.{member_name}"


def test_the_native_classes_say_what_their_stubs_say() -> None:
    stubs = ast.parse((PACKAGE / "_native.pyi").read_text())
    classes = [node for node in stubs.body if getattr(node, "name", "") in dryserve.__all__]
    assert len(classes) == 4
    for stub in classes:
        cls = getattr(dryserve, stub.name)
        assert inspect.getdoc(cls) == ast.get_docstring(stub)
        for method in stub.body:
            if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                assert inspect.getdoc(getattr(cls, method.name)) == ast.get_docstring(method)
