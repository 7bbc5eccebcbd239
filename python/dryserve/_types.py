"""The types of the commands' arguments."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Using(NamedTuple):
    """A policy with options, as `using` makes it."""

    policy: "PolicyLike"
    options: dict[str, object]


File: TypeAlias = str | os.PathLike[str]
"""The name of a file or a folder."""

Many: TypeAlias = T | Sequence[T]
"""One value or a list of them, where the command line repeats a flag."""

Pairs: TypeAlias = Many[str] | Mapping[str, object]
"""Values such as `"KEY=VALUE"`, or a dict of them."""

PolicyLike: TypeAlias = str | type | Using
"""A name such as `"vllm:max_num_seqs=64"` or `"module.Class"`, a class, or what `using` returns."""

Executor: TypeAlias = Literal["local", "ray"]
"""Where simulations run: on this process's threads, or on the Ray cluster that it has joined."""
