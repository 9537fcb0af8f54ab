"""Runs a search for a config's best values. Each trial is a member, as in a sweep."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config import dry_runs, grid, loading
from compressai_runner.config.difference import own_defaults
from compressai_runner.config.loading import Config, located
from compressai_runner.config.reading import Layer, leaves
from compressai_runner.config.recording import recorded
from compressai_runner.config.schema import RangeConfig, TuneConfig, validate
from compressai_runner.store.search_record import SearchRecord, read_search
from compressai_runner.study import ranking, trials
from compressai_runner.study.checking import Checker
from compressai_runner.study.member import Member, changed
from compressai_runner.study.plan import Study, plan_study
from compressai_runner.study.pruning import curve_of
from compressai_runner.study.reuse import StoredRuns
from compressai_runner.study.scheduling import Scheduler, has_ended
from compressai_runner.study.sweep import launcher_of
from compressai_runner.study.trials import Trial
from compressai_runner.support.console import say
from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import InputError, RunError, blaming
from compressai_runner.support.extras import import_extra
from compressai_runner.support.files import claimed
from compressai_runner.training.monitor import default_metric

_LENGTHS = ("steps", "epochs", "steps_per_epoch")
# A rollback would go on at a lower learning rate than the one that is being tried.
_OF_TRIALS = Layer({"divergence": {"tries": 0}})


def run_tuning(
    config: str | Path, overrides: Iterable[str] = (), dry_run: bool | None = None
) -> Path:
    """Start, finish or extend a search for the best values of some keys.

    Args:
        config: The path of a config file with a `tune` section, or a preset's name.
        overrides: `key=value` texts that change the config, such as `tune.trials=30`.
        dry_run: Whether to try only a few small steps of two trials, in a folder of their own. By
            default, the variable `DRY_RUN` decides.

    Returns:
        The path of `best.yaml`, which is the config with the best trial's values.

    Raises:
        InputError: If the config, its space or its folder cannot be used, or Optuna is missing.
        RunError: If no trial has finished, or one has failed other than by diverging. In that case
            the others are reported first.
    """
    search = Search(config, overrides, dry_runs.is_wanted(dry_run))
    folder = search.study.folder
    launcher = launcher_of(search.study, search.most_jobs)
    with claimed(folder / ".lock", f"another search is working on {folder}. Wait for it."):
        failures = Scheduler(search.take_up(), launcher, search.next_member).run()
        for trial in search.trials:
            if trial.member in failures:
                trial.failure = failures[trial.member]
        best = trials.conclude(search.study, search.trials, search.space, search.monitor)
        file = best and trials.write_best(folder, best, search.config_of(best.values))
    causes = [f"{grid.label(t.values)}: {t.failure}" for t in search.trials if t.failure]
    if causes:
        heading = f"{len(causes)} of {len(search.trials)} trials failed."
        raise RunError("\n  ".join([f"{heading} The same command tries them again.", *causes]))
    if not file:
        raise RunError("every trial has diverged. Lower the ranges in tune.space.")
    return file


class Search:
    """A search's settings and trials. Building it checks all that it can, and writes nothing."""

    def __init__(self, source: str | Path, overrides: Iterable[str], dry_run: bool) -> None:
        self._file, layers, changes = loading.read_layers(source, overrides)
        self._layers, self._dry_run = [*map(_with_dotted_space, [*layers, *changes])], dry_run
        whole = loading.stack(self._layers)
        with located(whole.origins):
            self._settings = settings = _settings_in(whole.data)
            import_extra("tune", "`tune`")
            from compressai_runner.study.space import read_space  # which imports Optuna

            best = {"monitor": settings.metric} if settings.metric else {}
            unused = dict.fromkeys(("rate", "names", "baseline", "warm_start"))
            self._layers.append(Layer({"callbacks": {"best": best}, "study": unused}))
        self._base = base = loading.resolve(self._file, self._layers)
        last = [base, *loading.stages_of(base).values()][-1].data
        metric = (last["callbacks"]["best"] or {}).get("monitor") or default_metric(last["loaders"])
        with located(whole.origins):
            with blaming(key="tune.metric"):
                self.monitor = ranking.monitor_of(metric, base.data)
            self.space = read_space(settings.space, own_defaults(base) | dict(leaves(base.data)))
        self._origins = {
            f"sweep.{key}": whole.origins.get(f"tune.space.{key}", "") for key in self.space
        }
        first = {key: axis.first for key, axis in self.space.items()}
        self.study = self._plan(first)
        self._count = min(settings.trials, 2) if dry_run else settings.trials
        # Trials that run at once cannot learn from each other.
        self.most_jobs = self._count if self.study.settings.jobs else math.ceil(self._count / 4)
        self._checker, self._seen = Checker(), -1
        with located(whole.origins):
            probes = self._probes(first)
        self.record = self._record()
        exact = [*self.space, *_LENGTHS, f"loaders.{self.monitor.loader}"]
        root = self.study.folder if dry_run else self.study.root
        self._stored = StoredRuns(root, self.study.folder, self._checker, exact)
        self.trials = [self._trial(values) for values in self.record.trials if self._holds(values)]
        members = [trial.member for trial in self.trials if trial.member]
        self.study = replace(self.study, members=members or self.study.members)
        if len(self.trials) < self._count or any(member.need() for member in members):
            say(f"Checking the ends of each range, for {self.study.folder}.")
            for probe in probes:
                with blaming(f"with {probe.label}"):
                    self._checker.check(probe, self.study)

    def config_of(self, values: grid.Values) -> Config:
        """Return the user's config with these values, under a name of its own."""
        (member,) = plan_study(self._file, self._layers, [self._sweep(values)]).members
        own = self._base.data
        return changed(member.config, name=f"{own['name']}-best", loggers=own["loggers"])

    def take_up(self) -> list[Member]:
        """Return the members of the trials that earlier commands have asked for."""
        self._note_finished()
        return [member for trial in self.trials if (member := self._admit(trial))]

    def next_member(self, states: Mapping[Member, str]) -> Member | None:
        """Learn from the trials that have ended, and return a new one if more are wanted."""
        from compressai_runner.study.space import suggest

        running = [member for member, state in states.items() if not has_ended(state)]
        if self._seen == len(states) - len(running) and len(self.trials) >= self._count:
            return None
        self._seen = len(states) - len(running)
        self._note_finished()
        while len(self.trials) < self._count:
            told = [
                (
                    trial.values,
                    None if trial.member in running else self.monitor.badness(trial.value),
                )
                for trial in self.trials
            ]
            if not (values := suggest(self.space, told, self._settings.seed)):
                say("Every point of the space has been tried.")
                self._count = len(self.trials)
                break
            self.record.trials.append(values)
            self.record.write(self.study.folder)
            self.trials.append(self._trial(values))
            if member := self._admit(self.trials[-1]):
                return member
        return None

    def _sweep(self, values: grid.Values) -> Layer:
        return Layer({"sweep": {key: [value] for key, value in values.items()}}, self._origins)

    def _plan(self, values: grid.Values) -> Study:
        """Plan a trial, as a study of one member."""
        layers = [_OF_TRIALS, *self._layers]
        study = plan_study(self._file, layers, [self._sweep(values)], self._dry_run)
        study.members[0].variant = {}  # so that all trials must be of one code
        return study

    def _member(self, values: grid.Values) -> Member:
        (member,) = self._plan(values).members
        # Each plan of a dry run has a new name.
        member.config = changed(member.config, name=f"{self.study.name}/{member.label}")
        return member

    def _probes(self, first: grid.Values) -> list[Member]:
        """Return a member for each choice and each end of a range, unless it changes the metric."""
        members, metric = {}, self.monitor.text
        usual = ranking.meaning_of(metric, self.study.members[0].config.data)
        for key, axis in self.space.items():
            for value in axis.values:
                member = self._member(first | {key: value})
                if ranking.meaning_of(metric, member.config.data) != usual:
                    raise InputError(
                        f"it changes what {metric} measures, so trials cannot be ranked by that. "
                        "Compare its values with `sweep`, or set tune.metric to a metric that does "
                        "not depend on it, such as valid.psnr.",
                        f"tune.space.{key}",
                    )
                members[member.label] = member
        return list(members.values())

    def _record(self) -> SearchRecord:
        """Return the folder's record, or a new one. Refuse trials that cannot join its own."""
        base, folder = self._base, self.study.folder
        meaning = ranking.meaning_of(self.monitor.text, recorded(base.data, base.references))
        basis = short_digest(repr([*map(base.data.get, _LENGTHS), *sorted(meaning.items())]))
        new = SearchRecord(self.monitor.text, str(self.monitor.mode), basis)
        if not (earlier := read_search(folder)):
            if any(folder.glob("[!.]*")):
                raise InputError(f"{folder} holds something else than a search. Use another name.")
            return new
        if replace(earlier, trials=[], finished=[]) != new:
            raise InputError(
                f"the trials in {folder} have another length, loss, metric or validation set, so "
                "new ones cannot be ranked with them. Give this search another name (name=...)."
            )
        return earlier

    def _holds(self, values: grid.Values) -> bool:
        has_keys = values.keys() == self.space.keys()
        return has_keys and all(axis.holds(values[key]) for key, axis in self.space.items())

    def _trial(self, values: grid.Values) -> Trial:
        try:
            member = self._member(values)
        except InputError as error:  # values that are sound each by itself may not go together
            return Trial(values, None, str(error))
        self._stored.place(member)
        return Trial(values, member)

    def _admit(self, trial: Trial) -> Member | None:
        """Check a trial and copy in any run that it reuses. Return its member, if that can run."""
        if member := trial.member:
            try:
                self._checker.check(member, self.study)
            except InputError as error:
                trial.failure = str(error)
                return None
            self._stored.copy_in(member)
            if member not in self.study.members:
                self.study.members.append(member)
        return member

    def _note_finished(self) -> None:
        """Tell the running trials, through the record, what they have to beat."""
        alike = not any(key.rpartition(".")[2] in _LENGTHS for key in self.space)
        self.record.finished = []
        if self._settings.prune and alike and "stages" not in self._base.data:
            for trial in self.trials:
                if trial.member and not trial.curve and trial.state == "finished":
                    trial.curve = curve_of(trial.member.folder, self.record)
            self.record.finished = [trial.curve for trial in self.trials if trial.curve]
        self.record.write(self.study.folder)


def _settings_in(config: dict[str, Any]) -> TuneConfig:
    if config.get("sweep"):
        cure = "Add sweep=null, and the values to tune at, as in task.lmbda=0.013."
        raise InputError(f"a search is of one run. {cure}", "sweep")
    return validate(TuneConfig, config.get("tune", {}), "tune")


def _with_dotted_space(layer: Layer) -> Layer:
    """Give `tune.space` dotted keys, so that layers merge however they have written them."""
    tune = layer.data.get("tune")
    if not isinstance(tune, dict) or not isinstance(tune.get("space"), dict):
        return layer
    ranges: dict[str, Any] = {}
    others = {}
    for key, value in leaves(tune["space"]):
        above, _, last = key.rpartition(".")
        if last in RangeConfig.model_fields and not isinstance(value, list):
            ranges.setdefault(above, {})[last] = value
        else:
            others[key] = value
    return replace(layer, data=layer.data | {"tune": tune | {"space": ranges | others}})
