"""Keeps a run's place in each of its training loaders."""

from typing import Any

from compressai_runner.training.components import Components
from compressai_runner.training.resumable_loader import ResumableLoader, make_resumable
from compressai_runner.training.state import RunState

#: Where each training loader stands, by its name.
Places = dict[str, dict[str, Any]]


class Feeds:
    """Holds a reader for each training loader, which is made when it is first asked for."""

    def __init__(self, state: RunState, components: Components) -> None:
        self._state, self._components = state, components
        self.reset()

    def reset(self) -> None:
        """Go back to the start of all the data."""
        self._readers: dict[str, ResumableLoader] = {}
        #: While a step's batches are drawn or run: where its loader stood before them.
        self.place_before_step: dict[str, Any] | None = None
        self._steps_before = 0

    def reader(self, name: str) -> ResumableLoader:
        if name not in self._readers:
            engine, loader = self._components.engine, self._components.loaders[name]
            ranks = engine.process_index, engine.num_processes
            self._readers[name] = make_resumable(name, loader, self._state.run_seed, *ranks)
        return self._readers[name]

    def readers(self) -> dict[str, ResumableLoader]:
        return {name: self.reader(name) for name in self._components.training_loaders}

    def current(self) -> ResumableLoader:
        """Return the reader for this turn: a new one, if a callback has replaced the loader."""
        name = self._state.loader_key
        if self.reader(name).loader is not self._state.loader:
            self._readers.pop(name).close()
        return self.reader(name)

    def places(self) -> Places:
        return {name: reader.state_dict() for name, reader in self.readers().items()}

    def open_step(self) -> None:
        """Note where the run stands before a step's batches are drawn."""
        self.place_before_step = self.reader(self._state.loader_key).state_dict()
        self._steps_before = self._state.step

    def close_step(self) -> None:
        self.place_before_step = None

    def undo_open_step(self) -> None:
        """After an error, go back to before the current step, unless it has moved the weights."""
        if self.place_before_step is not None and not self._components.updater.in_mid_step:
            self._state.step = self._steps_before
            self.reader(self._state.loader_key).load_state_dict(self.place_before_step)
            self.close_step()

    def skip(self, step: int, places: Places, suspects: dict[str, list[int]]) -> int:
        """After a rollback from `step`, leave out the batches that led to it, and count them.

        A run of so many steps goes on from the `places` that it had reached. One whose epochs are
        passes would lose most of a pass that way, so it leaves out only the `suspects`.
        """
        settings = self._state.settings
        count = (step - self._state.step) * settings.accumulate
        for name, place in places.items():
            if settings.steps or not suspects:
                self.reader(name).pass_over(place, None)
            elif name in suspects:
                fewer = self.reader(name).pass_over(place, suspects[name])
                count = count if fewer is None else fewer
        return count

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
