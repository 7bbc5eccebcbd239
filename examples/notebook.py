"""A notebook in `# %%` cells: open it in VS Code or through Jupytext, or run it as a script."""

# %% [markdown]
# # Try a scheduling idea
#
# vLLM serves prompts in order of arrival, so a short question can wait behind a long document.
# Would it help to serve the shortest prompt first?
#
# ## Load a trace
#
# A trace is a table of arrival times and lengths. Put your own in place of this made-up one.

# %%
import bisect
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import display

import dryserve

random = np.random.default_rng(0)
count = 1500
is_document = random.random(count) < 0.15
folder = tempfile.TemporaryDirectory()
trace = Path(folder.name, "trace.csv")
columns = {
    "arrival_s": random.gamma(0.2, 0.6, count).cumsum(),
    "input_tokens": random.integers(100, 600, count) * np.where(is_document, 30, 1),
    "output_tokens": random.integers(20, 300, count),
}
pd.DataFrame(columns).to_csv(trace, index=False)
display(dryserve.inspect(trace))

# %% [markdown]
# ## Write a policy
#
# A `Batcher` keeps the running requests within the engine's limits, and preempts when pages run
# out. The policy decides who comes next.


# %%
class ShortestFirst(dryserve.Policy):
    """Admits the shortest prompt first. A second of waiting makes up for `ageing` tokens."""

    def __init__(self, engine: dryserve.Engine, ageing: float = 1000.0) -> None:
        self.batcher = dryserve.Batcher(engine)
        self.waiting: list[dryserve.Sequence] = []
        self.ageing = ageing

    def add(self, request: dryserve.Sequence) -> None:
        bisect.insort(self.waiting, request, key=lambda r: r.prompt_len + self.ageing * r.sent)

    def remove(self, request: dryserve.Sequence) -> None:
        if not self.batcher.remove(request):
            self.waiting.remove(request)

    def schedule(self, step: dryserve.Step) -> None:
        self.batcher.continue_all(step)
        for request in self.batcher.take_preempted():
            self.add(request)
        while self.waiting and self.batcher.run(step, self.waiting[0]):
            del self.waiting[0]


# %% [markdown]
# ## Check it
#
# `check` tries thousands of small cases with tight pools, shared prefixes and aborts.

# %%
verdict = dryserve.check(policy=ShortestFirst, cases=2000)
assert verdict.ok
display(verdict)

# %% [markdown]
# A failure is shrunk to a case that can be read. This policy is plainly not first come, first
# served, and two requests are enough to show it.

# %%
verdict = dryserve.check(policy=ShortestFirst, promise="first-come-first-served")
assert len(verdict["violation"]["case"]["requests"]) == 2
display(verdict)

# %% [markdown]
# ## Compare it

# %%
comparison = dryserve.compare(trace=trace, policy=["vllm", ShortestFirst])
display(comparison)

# %% [markdown]
# Who gains, and who pays? Each run has a table of its requests.

# %%
requests = pd.concat(
    pd.DataFrame(run.requests).assign(policy=run["policy"]) for run in comparison.runs
)
requests["kind"] = np.where(requests.input_tokens < 1000, "question", "document")
mean_ttft_ms = requests.pivot_table("ttft_ms", index="kind", columns="policy")
assert mean_ttft_ms["ShortestFirst"]["question"] < mean_ttft_ms["vllm"]["question"]
display(mean_ttft_ms)

# %% [markdown]
# ## Plot
#
# A sweep varies any flag, or any of the policy's own arguments.

# %%
sweep = dryserve.sweep(trace=trace, policy=ShortestFirst, vary={"ageing": [0, 1000, 10000]})
display(pd.DataFrame(sweep.table)[["ageing", "mean_ttft_ms", "p99_ttft_ms"]])
for plot in sweep.plots.values():
    display(plot)
