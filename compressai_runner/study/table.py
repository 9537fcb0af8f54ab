"""Shows the members' states and progress in a table, and a report's table as text."""

import contextlib
import io
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from compressai_runner.reports import tables
from compressai_runner.study.member import Member
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError

_COLOURS = {"running": "cyan", "finished": "green", "failed": "red"}
_AT_REST = ("finished", "waiting", "pruned", "diverged")


class MemberTable:
    """Shows a live table on a terminal, and elsewhere a line for each change of state.

    As a context manager, it prints the whole table when the block ends.
    """

    def __init__(self) -> None:
        self._console = Console()
        self._states: dict[Member, str] = {}
        self._is_shown = False
        self._live = Live(console=self._console, auto_refresh=False, transient=True)

    def __enter__(self) -> "MemberTable":
        self._live.start()  # which shows nothing but on a terminal
        return self

    def __exit__(self, *error: Any) -> None:
        self._live.stop()
        # A log file has no width to fit into.
        console = self._console if self._console.is_terminal else Console(width=250)
        console.print(_table(self._states))

    def show(self, states: Mapping[Member, str]) -> None:
        """Update the display with each member's current state."""
        if self._console.is_terminal:
            room = max(1, self._console.height - 3)
            shown = set(sorted(states, key=lambda member: states[member] in _AT_REST)[:room])
            table = _table({member: state for member, state in states.items() if member in shown})
            table.caption = f"and {len(states) - room} more" if len(states) > room else None
            self._live.update(table, refresh=True)
        else:
            for member, state in states.items():
                if self._is_shown and state != self._states.get(member):
                    say(f"{member.label}: {state}")
        self._states, self._is_shown = dict(states), True


def _table(states: Mapping[Member, str]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("member", overflow="fold")
    table.add_column("state", no_wrap=True)
    for heading in ("step", "best", "bpp", "PSNR"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("loader", no_wrap=True)
    for member, state in states.items():
        colour = _COLOURS.get(state.partition(" ")[0], "")
        table.add_row(Text(member.label), Text(state, colour), *map(Text, _progress(member)))
    return table


def as_text(table: tables.Table) -> str:
    """Return one of a report's tables as text for the terminal, with its notes."""
    header = [column.title.replace(" (", "\n(") for column in table.columns]
    rows = [[*map(tables.Column.show, table.columns, row)] for row in table.rows]
    numbers = [n for n, column in enumerate(table.columns) if column.spec]
    return "\n".join([aligned(header, rows, numbers), *table.notes])


def aligned(header: list[str], rows: list[list[str]], to_right: Collection[int] = ()) -> str:
    """Return cells as lines of text. `to_right` has the columns that are aligned to the right."""
    shown = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        shown.add_column(Text(title), justify="right" if number in to_right else "left")
    for row in rows:
        shown.add_row(*map(Text, row))
    Console(file=(text := io.StringIO()), width=250, color_system=None).print(shown)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def _progress(member: Member) -> list[str]:
    """Return a member's step and best value, and its latest rate and PSNR with their loader."""
    rows = []
    for line in tail(member.folder.metrics):
        with contextlib.suppress(ValueError):  # the first and the last may be parts of a row
            rows.append(json.loads(line))
    rows = [row for row in rows if isinstance(row, dict)]
    total = member.config.data.get("steps")
    cells = [f"{rows[-1]['step'] if rows else 0}" + (f"/{total}" if total else ""), ""]
    with contextlib.suppress(InputError, KeyError, TypeError):  # it has no best value yet
        cells[1] = "{metric} {value:.5g}".format(**member.folder.read_record()["best"])
    for row in reversed(rows):
        rates = [row[key] for key in ("bpp", "bpp_estimate", "bpp_noisy") if row.get(key)]
        if rates and row.get("psnr"):
            return [*cells, f"{rates[0]:.4f}", f"{row['psnr']:.2f}", row["loader"]]
    return cells


def tail(path: Path, start: int = 0, size: int = 8192) -> list[str]:
    """Return the lines in a file's last `size` bytes, from offset `start` at the earliest."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace").splitlines()
    except OSError:  # not there yet, or replaced at this moment
        return []
