"""Metrics as JSONL and CSV.

A checkpoint holds each file's number of rows. Resuming cuts the file back to it, since the rows
after that are about to be written again.
"""

import csv
import io
import itertools
from pathlib import Path
from typing import Any

from compressai_runner.loggers.base import Logger, Place
from compressai_runner.support.errors import naming
from compressai_runner.support.files import to_json, write_text


def _append(path: Path, text: str) -> None:
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", newline="") as file:
            file.write(text)


class JsonlLogger(Logger):
    """Writes the metrics to `metrics.jsonl`, as one JSON object a line.

    Each object has `step`, `epoch`, `loader`, `per` and the metrics.

    Args:
        logdir: The run's folder. The runner passes it.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__()
        self._path = Path(logdir) / "metrics.jsonl"
        self._rows = 0

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        head = {"step": place.step, "epoch": place.epoch, "loader": place.loader, "per": per}
        _append(self._path, to_json(head | metrics | head) + "\n")
        self._rows += 1

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._path.exists():
            with self._path.open("rb+") as file:
                lines = itertools.islice(file, state["rows"])
                sizes = [len(line) for line in lines if line.endswith(b"\n")]
                file.truncate(sum(sizes))
            self._rows = len(sizes)


class CsvLogger(Logger):
    """Writes the metrics to `csv/<loader>_steps.csv` and `csv/<loader>_epochs.csv`.

    A new metric adds a column.

    Args:
        logdir: The run's folder. The runner passes it.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__()
        self._folder = Path(logdir) / "csv"
        self._columns: dict[str, list[str]] = {}
        self._rows: dict[str, int] = {}

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        loader = "run" if place.loader in (None, "_epoch_") else place.loader
        name = f"{loader}_{per}s.csv"
        row = {"step": place.step, "epoch": place.epoch} | metrics
        if new := [column for column in row if column not in self._columns.get(name, [])]:
            self._rewrite(name, self._rows.get(name), new)
        _append(self._folder / name, _as_csv([[row.get(c, "") for c in self._columns[name]]]))
        self._rows[name] += 1

    def _rewrite(self, name: str, count: int | None, wanted: list[str]) -> None:
        """Keep the first `count` rows, or all of them, under a header with the `wanted` columns."""
        path = self._folder / name
        text = path.read_text(encoding="utf-8") if path.exists() and count != 0 else ""
        columns, *rows = list(csv.reader(io.StringIO(text))) or [[]]
        rows, new_columns = rows[:count], [column for column in wanted if column not in columns]
        self._columns[name], self._rows[name] = columns + new_columns, len(rows)
        padded = [row + [""] * len(new_columns) for row in rows]
        write_text(path, _as_csv([self._columns[name], *padded]))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": dict(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counts = state["rows"]
        for path in [*self._folder.glob("*_steps.csv"), *self._folder.glob("*_epochs.csv")]:
            self._rewrite(path.name, counts.get(path.name, 0), [])


def _as_csv(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
