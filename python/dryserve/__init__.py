"""A dry run for LLM serving: simulate schedulers, check them, and plan capacity.

Keyword arguments are the keys of a scenario file, which are the command line's flags:

>>> import dryserve
>>> dryserve.run(num_prompts=100, request_rate=10)["completed"]
100
"""

from ._commands import (
    calibrate,
    check,
    compare,
    inspect,
    plan,
    policies,
    replay,
    run,
    sweep,
    validate,
)
from ._errors import InputError, ViolationError
from ._native import VERSION, Batcher, Engine, Sequence, Step
from ._policy import Policy
from ._results import Comparison, Plot, Result, Run, Table
from ._using import using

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
    "calibrate",
    "check",
    "compare",
    "inspect",
    "plan",
    "policies",
    "replay",
    "run",
    "sweep",
    "using",
    "validate",
]
