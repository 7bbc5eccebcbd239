"""What the commands return."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from . import _native

File = str | os.PathLike[str]


class Table(dict[str, list[Any]]):
    """Columns by name, which `pandas.DataFrame` and `polars.DataFrame` take as they are."""

    def __repr__(self) -> str:
        rows = len(next(iter(self.values()), ()))
        return f"<Table of {rows:,} rows: {', '.join(self)}>"


class Plot(NamedTuple):
    """One plot, which a notebook shows."""

    name: str
    svg: str

    def __repr__(self) -> str:
        return f"<Plot {self.name}>"

    def _repr_svg_(self) -> str:
        return self.svg


class Result(Mapping[str, Any]):
    """A command's answer. Its keys are those that `--json` prints."""

    def __init__(self, answer: _native.Answer) -> None:
        self._answer = answer
        self._document: dict[str, Any] = json.loads(answer.json)

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __len__(self) -> int:
        return len(self._document)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._answer.text

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """It pickles as a plain dict of its figures, such as a process pool should return."""
        return dict, (self._document,)

    @property
    def ok(self) -> bool:
        """False for a violation, or for targets that nothing meets. So is the result itself."""
        return self._answer.ok

    @property
    def json(self) -> str:
        """The bytes that `--json` prints."""
        return self._answer.json

    @property
    def table(self) -> Table:
        """One row for each run, candidate or round, with its numbers and settings."""
        lists = (self[key] for key in ("runs", "candidates", "rounds") if key in self)
        rows = [dict(_cells(row)) for row in next(lists, [self.get("trace", self._document)])]
        names = dict.fromkeys(name for row in rows for name in row)
        return Table({name: _column([row.get(name) for row in rows]) for name in names})

    @cached_property
    def plots(self) -> dict[str, Plot]:
        """The plots of its report, by name."""
        files = ((*os.path.splitext(name), data) for name, data in self._answer.files())
        return {name: Plot(name, data.decode()) for name, kind, data in files if kind == ".svg"}

    def save(self, folder: File) -> None:
        """Writes its report, plots and `results.json`. It replaces only dryserve's own files."""
        self._answer.save(os.path.expanduser(folder))

    def _repr_html_(self) -> str:
        from base64 import b64encode
        from html import escape

        images = (
            f'<img alt="{escape(plot.name)}" style="max-width: 100%; width: 34em" '
            f'src="data:image/svg+xml;base64,{b64encode(plot.svg.encode()).decode()}">'
            for plot in self.plots.values()
        )
        return f"<pre>{escape(repr(self))}</pre>{''.join(images)}"


class Run(Result):
    """One policy's run. Its keys are the summary's."""

    @cached_property
    def requests(self) -> Table:
        """One row for each request, as in `requests.csv`."""
        return Table(self._answer.runs[0].requests())

    @cached_property
    def steps(self) -> Table:
        """One row for each step of each replica."""
        return Table(self._answer.runs[0].steps())


class Comparison(Result):
    """Several policies on the same requests."""

    @cached_property
    def runs(self) -> list[Run]:
        """Each policy's run, in the order in which they were given."""
        return [Run(served.answer()) for served in self._answer.runs]


def _cells(row: Mapping[str, Any]) -> Iterable[tuple[str, object]]:
    """The plain values of a row, and of a candidate's summary."""
    cells = {**row, **row.get("summary", {})}
    return ((key, value) for key, value in cells.items() if not isinstance(value, dict | list))


def _column(values: list[Any]) -> list[Any]:
    """Polars wants one type in a column."""
    kinds = {type(value) for value in values if value is not None}
    common = float if kinds == {int, float} else str
    return values if len(kinds) < 2 else [v if v is None else common(v) for v in values]
