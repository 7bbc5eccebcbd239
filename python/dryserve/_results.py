"""What the commands return."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from . import _native
from ._types import File

ROW_LISTS = ("runs", "candidates", "rounds", "points", "steps", "policies")
"""The keys under which a result may have its rows. The first that holds a list counts."""


class Table(dict[str, list[Any]]):
    """Columns by name, which `pandas.DataFrame` and `polars.DataFrame` take as they are."""

    def __repr__(self) -> str:
        first_column = next(iter(self.values()), [])
        return f"<Table of {len(first_column):,} rows: {', '.join(self)}>"


class Plot(NamedTuple):
    """One plot, which a notebook shows."""

    name: str
    """Its file's name in a report's folder, without `.svg`."""
    svg: str
    """The whole image, as SVG."""

    def __repr__(self) -> str:
        return f"<Plot {self.name}>"

    def _repr_svg_(self) -> str:
        return self.svg


class Result(Mapping[str, Any]):
    """A command's report. Its keys are those that `--json` prints, and `print` shows its text.

    In a notebook it shows its plots too. It pickles as a plain dict of its keys.
    """

    def __init__(self, report: _native.Report) -> None:
        self._report = report

    @cached_property
    def _document(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self.json)
        return document

    @cached_property
    def _files(self) -> dict[str, bytes]:
        return self._report.files()

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __len__(self) -> int:
        return len(self._document)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._report.text().rstrip() + "\n"

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (self._document,)

    @property
    def ok(self) -> bool:
        """False for a violation, or for targets that nothing meets. So is `bool(result)`."""
        return self._report.passed()

    @cached_property
    def json(self) -> str:
        """The bytes that `--json` prints."""
        return self._report.json()

    @property
    def html(self) -> str | None:
        """The page that is saved as `report.html`. `check`, `replay` and `policies` have none."""
        page = self._files.get("report.html")
        return None if page is None else page.decode()

    @property
    def messages(self) -> list[str]:
        """What the command line would have said on standard error, such as that a sweep resumed."""
        return self._report.messages

    @property
    def table(self) -> Table:
        """One row for each run, candidate, round, point, step or policy, with its plain values."""
        rows = [_plain_values(row) for row in self._rows()]
        table = Table()
        for row in rows:
            for name in row:
                if name not in table:
                    table[name] = _of_one_type([other.get(name) for other in rows])
        return table

    @cached_property
    def plots(self) -> dict[str, Plot]:
        """The plots of its report, by name."""
        plots = {}
        for file, contents in self._files.items():
            if file.endswith(".svg"):
                name = file.removesuffix(".svg")
                plots[name] = Plot(name, contents.decode())
        return plots

    def save(self, folder: File) -> None:
        """Writes the files that `out=folder` would have. It replaces only dryserve's own files."""
        self._report.save(os.path.expanduser(folder))

    def _rows(self) -> list[Mapping[str, Any]]:
        for key in ROW_LISTS:
            if isinstance(self.get(key), list):
                return list(self[key])
        return [self.get("trace", self._document)]

    def _repr_html_(self) -> str:
        from base64 import b64encode
        from html import escape

        html = f"<pre>{escape(repr(self))}</pre>"
        for plot in self.plots.values():
            image = b64encode(plot.svg.encode()).decode()
            html += (
                f'<img alt="{escape(plot.name)}" style="max-width: 100%; width: 34em" '
                f'src="data:image/svg+xml;base64,{image}">'
            )
        return html


class Run(Result):
    """One policy's run. Its keys are the summary's."""

    @cached_property
    def requests(self) -> Table:
        """One row for each request, with the columns of `requests.csv`."""
        return Table(self._report.requests())

    @cached_property
    def steps(self) -> Table:
        """One row for each step of each replica.

        The columns are `replica`, `start_s`, `duration_ms`, `host_ms`, `device_ms`, `requests`,
        `tokens`, `context_tokens` (those of prefill), `preempted`, `running`, `waiting` and
        `kv_use`. For a built-in policy they come from a second, identical run.
        """
        return Table(self._report.steps())


class Comparison(Result):
    """Several policies on the same requests."""

    @cached_property
    def runs(self) -> list[Run]:
        """Each policy's run, in the order in which they were given."""
        return [Run(report) for report in self._report.runs()]


def _plain_values(row: Mapping[str, Any]) -> dict[str, object]:
    """The numbers and text of a row, and of a candidate's summary or a point's prediction."""
    values = dict(row)
    for key in ("summary", "predicted"):
        if isinstance(row.get(key), dict):
            values.update(row[key])
    return {key: value for key, value in values.items() if not isinstance(value, dict | list)}


def _of_one_type(values: list[Any]) -> list[Any]:
    """Polars wants one type in a column."""
    types = {type(value) for value in values if value is not None}
    if len(types) < 2:
        return values
    convert = float if types == {int, float} else str
    return [None if value is None else convert(value) for value in values]
