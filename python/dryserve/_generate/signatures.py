"""The source of `_commands.py` and `_using.py`."""

import textwrap

from .keywords import COMMANDS, Command, Parameter, PolicyOptions, keywords_of, policy_options

LINE_WIDTH = 100
NOTICE = "Written by `python -m dryserve._generate`. Do not edit it by hand."

COMMANDS_HEADER = f'''"""The commands, each with its settings as typed keywords.

{NOTICE}
"""

from __future__ import annotations

from typing import Literal

from ._call import accepts_any_spelling, call
from ._results import Comparison, Result, Run
from ._types import Executor, File, Many, Pairs, PolicyLike
'''

USING_HEADER = f'''"""`using`, with each built-in policy's options as typed keywords.

{NOTICE}
"""

from __future__ import annotations

from typing import Literal, overload

from ._types import PolicyLike, Using
'''

USING_SUMMARY = (
    "A policy with options, as `NAME:key=value` is on the command line. The options of a class are "
    "the arguments of its `__init__`, and the limits of vLLM's engine. Defaults here are for the "
    "default model and GPU; `policies` gives them for others."
)


def generated_modules() -> dict[str, str]:
    """The source of each generated module, by its file's name."""
    commands = [COMMANDS_HEADER] + [_command_source(command) for command in COMMANDS]
    policies = policy_options()
    using = [USING_HEADER] + [_overload_source(policy) for policy in policies]
    using.append(_using_source(policies))
    return {"_commands.py": "\n\n".join(commands), "_using.py": "\n\n".join(using)}


def _command_source(command: Command) -> str:
    keywords = keywords_of(command)
    lines = ["@accepts_any_spelling", f"def {command.name}("]
    lines += [_declaration(parameter) for parameter in command.positional]
    if not command.positional[-1].name.startswith("*"):
        lines += ["    /,", "    *,"]
    lines += [_declaration(parameter) for parameter in keywords]
    lines.append(f") -> {command.returns}:")

    lines += _wrap(f'"""{command.summary}', indent=4)
    lines += ["", "    A keyword that is None is left at its default.", "", "    Args:"]
    lines += _described(command.positional + keywords)
    lines += ["", "    Raises:"]
    lines += _wrap("InputError: A setting or a file cannot be used.", indent=8)
    lines.append('    """')
    lines.append(f'    return {command.returns}(call("{command.name}", locals()))')
    return "\n".join(lines) + "\n"


def _overload_source(policy: PolicyOptions) -> str:
    lines = [
        "@overload",
        "def using(",
        f'    name: Literal["{policy.name}"],',
        "    /,",
        "    *,",
    ]
    lines += [_declaration(option) for option in policy.options]
    lines.append(") -> Using: ...")
    return "\n".join(lines) + "\n"


def _using_source(policies: list[PolicyOptions]) -> str:
    signature = "def using(name: PolicyLike, /, **options: object) -> Using:"
    lines = ["@overload", f"{signature} ...", "", "", signature]
    lines += _wrap(f'"""{USING_SUMMARY}', indent=4)
    for policy in policies:
        lines += ["", f'    Options of "{policy.name}":']
        lines += _described(policy.options)
    lines += ['    """', "    return Using(name, options)"]
    return "\n".join(lines) + "\n"


def _declaration(parameter: Parameter) -> str:
    default = "" if parameter.default is None else f" = {parameter.default}"
    return f"    {parameter.name}: {parameter.type}{default},"


def _described(parameters: list[Parameter]) -> list[str]:
    lines = []
    for parameter in parameters:
        lines += _wrap(f"{parameter.name}: {parameter.help}", indent=8, hanging=4)
    return lines


def _wrap(text: str, indent: int, hanging: int = 0) -> list[str]:
    return textwrap.wrap(
        text.replace("\\", "\\\\"),
        LINE_WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_on_hyphens=False,
    )
