"""Policies that would win a comparison unfairly, or whose faults need large cases to show."""

import math
from collections.abc import Callable
from typing import Any

import pytest

import dryserve
from policies import ByHand, FirstCome

BUSY = {"num_prompts": 60, "request_rate": 100, "max_num_seqs": 4}


class AdmitsAll(ByHand):
    def schedule(self, step: dryserve.Step) -> None:
        super().schedule(step)
        if self.waiting and step.scheduled_tokens < 100 and step.schedule(self.waiting[0], 1):
            self.running.append(self.waiting.pop(0))


@pytest.mark.parametrize("name", ["run", "compare", "sweep", "plan"])
def test_the_sequence_limit_holds_without_a_check(name: str) -> None:
    with pytest.raises(dryserve.ViolationError, match="sequence-limit"):
        getattr(dryserve, name)(**BUSY, policy=AdmitsAll)


class Rotates(FirstCome):
    """Preempts at every 40th token, though it has promised to repeat its batch."""

    def schedule(self, step: dryserve.Step) -> None:
        for request in self.batcher.running:
            if request.status == "decoding" and request.generated % 40 == 39:
                self.batcher.remove(request)
                step.preempt(request)
                self.waiting.append(request)
        super().schedule(step)

    def repeats(self) -> float:
        return 0 if self.waiting else math.inf


def test_a_false_promise_fails_the_check_and_gives_one_answer() -> None:
    assert dryserve.check(policy=Rotates)["violation"]["invariant"] == "fast-forwarding"
    keys = {"num_prompts": 100, "request_rate": 2, "async_scheduling": False, "policy": Rotates}
    assert dryserve.run(**keys)["preemptions"] == 300
    assert dryserve.sweep(**keys, vary={"seed": [0]}).table["preemptions"] == [300]
    with pytest.raises(dryserve.ViolationError, match="fast-forwarding"):
        dryserve.run(**keys, check=True)


@pytest.mark.parametrize("hook", ["repeats", "skip"])
def test_an_exception_in_fast_forwarding_is_raised(hook: str) -> None:
    def fail(*_: object) -> None:
        raise LookupError("mine")

    hooks: dict[str, Callable[..., object]] = {"repeats": Rotates.repeats, hook: fail}
    with pytest.raises(LookupError, match="mine"):
        dryserve.run(num_prompts=3, policy=type("Raises", (FirstCome,), hooks))


class ShedsBacklog(FirstCome):
    def schedule(self, step: dryserve.Step) -> None:
        super().schedule(step)
        while len(self.waiting) > 20:
            step.drop(self.waiting.pop())


class RefusesLongOutputs(FirstCome):
    def output_room(self, prompt_len: int, room: int) -> int:
        return min(room, 512)


@pytest.mark.parametrize("policy", [ShedsBacklog, RefusesLongOutputs])
def test_turning_requests_away_must_be_declared(policy: type) -> None:
    assert dryserve.check(policy=policy)["violation"]["invariant"] == "no-needless-drops"
    declared = type("Declared", (policy,), {"admission_control": True})
    assert dryserve.check(policy=declared, cases=500)


def test_a_drop_is_its_own_outcome() -> None:
    run = dryserve.run(**BUSY, policy=ShedsBacklog)
    assert run["aborted"] == 0
    assert run["dropped"] == run.requests["outcome"].count("dropped") > 0


class NewestFirst(FirstCome):
    def add(self, request: dryserve.Sequence) -> None:
        self.waiting.insert(0, request)


def test_starvation_is_reported() -> None:
    result = dryserve.check(policy=NewestFirst, cases=2000)
    assert result
    assert result["starvation"]["overtaken_by"] >= 50
    assert "STARVES" in str(result)
    assert dryserve.check(policy=FirstCome, cases=2000)["starvation"] is None


class LosesPreempted(FirstCome):
    def schedule(self, step: dryserve.Step) -> None:
        super().schedule(step)
        self.waiting = [request for request in self.waiting if request.status != "preempted"]

    def remove(self, request: dryserve.Sequence) -> None:
        if self.batcher.remove(request) or request not in self.waiting:
            return
        self.waiting.remove(request)


def test_a_failure_names_its_cause() -> None:
    violation = dryserve.check(policy=LosesPreempted)["violation"]
    assert "was preempted at step" in violation["cause"]
    assert any("preempted" in line for line in violation["last_steps"])


class ShortestOutputFirst(FirstCome):
    def schedule(self, step: dryserve.Step) -> None:
        self.waiting.sort(key=lambda request: request.max_tokens)
        super().schedule(step)


def test_max_tokens_tells_nothing_unless_exact_lengths_are_asked_for() -> None:
    def median_ttft_ms(policy: type, **keys: Any) -> float:
        run = dryserve.run(**BUSY, random_range_ratio=0.8, policy=policy, **keys)
        return float(run["median_ttft_ms"])

    fair = median_ttft_ms(FirstCome)
    assert median_ttft_ms(ShortestOutputFirst) == fair
    assert median_ttft_ms(ShortestOutputFirst, ignore_eos=True) < 0.9 * fair
