"""Starts each member when there is room and its parent has finished, until all have ended."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from compressai_runner.curves.of_runs.ruin import ruin_of
from compressai_runner.study.launcher import Launcher
from compressai_runner.study.member import Member, Need, changed
from compressai_runner.study.table import MemberTable, tail
from compressai_runner.support.console import listed, say, warn
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.training.signals import Signals, exit_for

_PAUSE_SECONDS = 0.5
_MOST_WARNINGS = 30


def has_ended(state: str) -> bool:
    return state in ("finished", "failed", "pruned", "diverged")


class Scheduler:
    """Runs a study's members through a launcher, and keeps the table of their states up to date.

    Whenever there is room, `more` is given their states, and returns a further member or None.
    """

    def __init__(
        self,
        members: list[Member],
        launcher: Launcher,
        more: Callable[[Mapping[Member, str]], Member | None] = lambda states: None,
    ) -> None:
        self._launcher, self._more = launcher, more
        self._states = {member: _state_at_rest(member) for member in members}
        #: What each running member was started for; None for one that an earlier sweep started.
        self._running: dict[Member, Need | None] = {}
        self._log_starts: dict[Member, int] = {}
        self._failures: dict[Member, str] = {}

    def run(self) -> dict[Member, str]:
        """Run the members until all have ended, and return why each one that failed did so."""
        signals, stopping = Signals(more=()), False  # a closed terminal must not cancel jobs
        try:
            with signals.caught(), MemberTable() as table:
                self._running = dict.fromkeys(self._launcher.adopt())
                table.show(self._states)
                while True:
                    if signals.received and not stopping:
                        stopping = True
                        say("Stopping: the members are saving. A second Ctrl-C leaves at once.")
                        self._launcher.stop()
                    self._collect(stopping)
                    self._add_members(signals)
                    self._start(signals)
                    table.show(self._states)
                    self._add_members(signals)  # one that could not start has left room
                    if not self._running and (stopping or "waiting" not in self._states.values()):
                        break
                    time.sleep(_PAUSE_SECONDS)
        finally:
            self._launcher.close()
        self._repeat_warnings()
        if signals.received:
            say("Run the same command again to go on.")
            raise exit_for(signals.received)
        return self._failures

    def _collect(self, stopping: bool) -> None:
        alive = self._launcher.poll()
        self._states |= alive
        for member in [member for member in self._running if member not in alive]:
            tried = self._running.pop(member)
            try:
                need = member.need()
            except InputError as error:
                self._fail(member, str(error))
                continue
            if need is None:
                self._states[member] = member.verdict or "finished"
            elif stopping:
                self._states[member] = "stopped"
            elif tried is None or (tried, need) == ("train", "score"):
                self._states[member] = "waiting"
            elif need == "score":
                cause = self._cause(member)
                self._fail(member, f"it has no result for its inference loaders: {cause}")
            else:
                self._fail(member, self._cause(member))

    def _add_members(self, signals: Signals) -> None:
        while sum(not has_ended(state) for state in self._states.values()) < self._launcher.jobs:
            if signals.received or not (member := self._more(self._states)):
                return
            self._states[member] = _state_at_rest(member)

    def _start(self, signals: Signals) -> None:
        waiting = [member for member, state in self._states.items() if state == "waiting"]
        # Parents go first, since others wait for them.
        for member in sorted(waiting, key=lambda member: member.parent is not None):
            if signals.received or len(self._running) >= self._launcher.jobs:
                return
            if (parent := member.parent) and not member.folder.last.exists():
                if parent in self._failures:
                    self._fail(member, f"it starts from {parent.label}, which failed")
                if self._states[parent] != "finished":
                    continue
                if cause := _ruined_start(parent):
                    self._fail(member, cause)
                    continue
            need = member.need() or "train"
            config = changed(member.config, phase="infer") if need == "score" else member.config
            self._log_starts[member] = member.log.stat().st_size if member.log.exists() else 0
            try:
                self._launcher.start(member, config)
            except (RunError, OSError) as error:
                self._fail(member, str(error))
            else:
                self._running[member] = need
                self._states[member] = self._launcher.poll().get(member, "running")

    def _repeat_warnings(self) -> None:
        """Print each warning that the members have put into their logs, once."""
        members: dict[str, list[Member]] = defaultdict(list)
        for member, start in self._log_starts.items():
            for line in dict.fromkeys(tail(member.log, start, size=sys.maxsize)):
                if line.startswith("warning: "):
                    members[line.removeprefix("warning: ")].append(member)
        for number, (text, own) in enumerate(members.items()):
            if number == _MOST_WARNINGS:
                warn(f"the logs in {own[0].log.parent} have {len(members) - number:,} more")
                break
            warn(f"{listed([member.label for member in own], 2)}: {text}")

    def _fail(self, member: Member, cause: str) -> None:
        self._states[member], self._failures[member] = "failed", cause

    def _cause(self, member: Member) -> str:
        lines = tail(member.log, self._log_starts[member], size=65536)
        said = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        return f"{said[0] if said else self._launcher.ending(member)}\n    log: {member.log}"


def _state_at_rest(member: Member) -> str:
    return "waiting" if member.need() else member.verdict or "finished"


def _ruined_start(parent: Member) -> str | None:
    """Say why no member can start from this one's weights, if they are ruined."""
    (folder := parent.folder).read_record()
    if found := ruin_of(folder):
        return (
            f"it starts from {parent.label}, whose last.pt is far worse than best.pt: {found}. "
            f"Delete {folder.path}, and sweep again with divergence.rollback=true."
        )
    return None
