"""The page `docs/python-api.md`, from the settings and from the package's docstrings."""

import ast
import re
from itertools import pairwise
from pathlib import Path

from .keywords import COMMANDS, Command, Parameter, keywords_of, policy_options
from .signatures import NOTICE, USING_SUMMARY

RESULT_CLASSES = {"_results.py": ["Result", "Run", "Comparison", "Table", "Plot"]}
POLICY_CLASSES = {
    "_policy.py": ["Policy"],
    "_native.pyi": ["Engine", "Sequence", "Step", "Batcher"],
}
ERROR_CLASSES = {"_errors.py": ["InputError", "ViolationError"]}
CLASS_SECTIONS = {
    "Results": RESULT_CLASSES,
    "Policies in Python": POLICY_CLASSES,
    "Errors": ERROR_CLASSES,
}
ARGUMENT_TYPES = ["File", "Many", "Pairs", "PolicyLike", "Executor"]


def reference_page(package: Path) -> str:
    """`package` is the folder of the package's source."""
    blocks = [
        "# Python API reference",
        f"<!-- {NOTICE} -->",
        "Everything here is in the `dryserve` module, and in `help()`. [Python](python.md) is the "
        "guide.",
        _contents(),
        "## Commands",
        "A keyword that is `None` is left at its default. Each is a flag of the command line, "
        "and a key of a scenario file.",
    ]
    for command in COMMANDS:
        blocks += _command(command)
    blocks += _using()
    for title, files in CLASS_SECTIONS.items():
        blocks.append(f"## {title}")
        for file, names in files.items():
            module = ast.parse((package / file).read_text(encoding="utf-8"))
            classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
            for name in names:
                blocks += _class(classes[name])
    types = ast.parse((package / "_types.py").read_text(encoding="utf-8"))
    blocks += ["## Argument types", _argument_types(types)]
    return "\n\n".join(blocks) + "\n"


def _class_names(files: dict[str, list[str]]) -> list[str]:
    return [name for names in files.values() for name in names]


def _link(name: str) -> str:
    anchor = "argument-types" if name in ARGUMENT_TYPES else name.lower()
    # The commands come first on the page, and `run` takes the anchor that `Run` would have.
    if name[0].isupper() and any(command.name == anchor for command in COMMANDS):
        anchor += "-1"
    return f"[`{name}`](#{anchor})"


def _contents() -> str:
    sections = {"Commands": [command.name for command in COMMANDS] + ["using"]}
    for title, files in CLASS_SECTIONS.items():
        sections[title] = _class_names(files)
    sections["Argument types"] = ARGUMENT_TYPES
    rows = [[title, ", ".join(map(_link, names))] for title, names in sections.items()]
    return _table(["Section", "Names"], rows)


def _command(command: Command) -> list[str]:
    own = command.positional + keywords_of(command)
    blocks = [f"### {command.name}", f"{command.summary} It returns a {_link(command.returns)}."]
    # The commands that take a scenario share most keywords, which are listed once.
    if command.name in ("compare", "sweep", "plan"):
        of_run = keywords_of(COMMANDS[0])
        own_names = {parameter.name for parameter in own}
        lacking = [f"`{keyword.name}`" for keyword in of_run if keyword.name not in own_names]
        exceptions = f", but for {', '.join(lacking)}" if lacking else ""
        blocks.append(f"It also takes the keywords of {_link('run')}{exceptions}.")
        own = [parameter for parameter in own if parameter not in of_run]
    return [*blocks, _parameters(own)]


def _using() -> list[str]:
    blocks = ["### using", "```python\nusing(name, /, **options)\n```", USING_SUMMARY]
    for policy in policy_options():
        blocks += [f'#### `using("{policy.name}")`', f"{policy.summary}."]
        blocks.append(_parameters(policy.options))
    return blocks


def _parameters(parameters: list[Parameter]) -> str:
    rows = []
    for parameter in parameters:
        annotation = parameter.type
        if parameter.default == "None":
            annotation = annotation.removesuffix(" | None")
        rows.append([f"`{parameter.name}`", f"`{annotation}`", parameter.help])
    return _table(["Parameter", "Type", "Meaning"], rows)


def _class(cls: ast.ClassDef) -> list[str]:
    blocks = [f"### {cls.name}", ast.get_docstring(cls) or ""]
    if any(ast.unparse(base) == "Result" for base in cls.bases):
        blocks.append(f"It has all the members of a {_link('Result')}.")
    rows = []
    for name, (annotation, doc) in _documented_variables(cls.body).items():
        rows.append([f"`{name}: {ast.unparse(annotation.annotation)}`", doc])
    for method in cls.body:
        if isinstance(method, ast.FunctionDef) and (doc := ast.get_docstring(method) or ""):
            is_constructor = method.name in ("__init__", "__new__")
            if is_constructor or not method.name.startswith("_"):
                rows.append([f"`{_signature(cls, method)}`", doc])
    if rows:
        blocks.append(_table(["Member", "Meaning"], rows))
    return blocks


def _signature(cls: ast.ClassDef, method: ast.FunctionDef) -> str:
    returns = ast.unparse(method.returns) if method.returns else "None"
    if any("property" in ast.unparse(decorator) for decorator in method.decorator_list):
        return f"{method.name}: {returns}"
    parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(method.args))
    if method.name.startswith("__"):
        return f"{cls.name}({parameters})"
    return f"{method.name}({parameters}) -> {returns}"


def _documented_variables(body: list[ast.stmt]) -> dict[str, tuple[ast.AnnAssign, str]]:
    """Each annotated variable that a string follows, with that string."""
    variables = {}
    for statement, following in pairwise(body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            doc = str(ast.literal_eval(following.value))
            variables[ast.unparse(statement.target)] = (statement, doc)
    return variables


def _argument_types(module: ast.Module) -> str:
    variables = _documented_variables(module.body)
    rows = []
    for name in ARGUMENT_TYPES:
        alias, doc = variables[name]
        definition = ast.unparse(alias.value) if alias.value else ""
        rows.append([f"`{name}`", f"`{definition}`", doc])
    return _table(["Type", "Definition", "Meaning"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    for row in rows:
        cells = [" ".join(cell.split()).replace("|", "\\|") for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
