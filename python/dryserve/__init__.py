"""A dry run for LLM serving: simulate schedulers, check them, and plan capacity.

Keyword arguments are the keys of a scenario file, which are the command line's flags:

>>> import dryserve
>>> dryserve.run(num_prompts=100, request_rate=10)["completed"]
100
"""

from ._commands import check, compare, inspect, plan, run, sweep
from ._errors import InputError, ViolationError
from ._native import VERSION, Batcher, Engine, Sequence, Step
from ._policy import Policy, using
from ._results import Comparison, Plot, Result, Run, Table

__version__ = VERSION

__all__ = [
    "Batcher",
    "Comparison",
    "Engine",
    "InputError",
    "Plot",
    "Policy",
    "Result",
    "Run",
    "Sequence",
    "Step",
    "Table",
    "ViolationError",
    "check",
    "compare",
    "inspect",
    "plan",
    "run",
    "sweep",
    "using",
]
