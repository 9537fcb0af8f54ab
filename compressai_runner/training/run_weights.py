"""Freezes parameters, and swaps between the weights that train and those that are scored."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from compressai_runner.models.weights import state_dicts
from compressai_runner.training.runner_type import Runner


class RunWeights:
    """The runner's part that changes its models' weights from outside the step."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: The parameters that the settings froze, as opposed to code in mid-run.
        self.frozen_at_start: list[str] = []
        #: While the evaluation weights are in place: the training weights that they replaced.
        self._replaced: dict[str, state_dicts.Weights] | None = None

    def set_trainable(self, names: Collection[str], trainable: bool) -> None:
        """Freeze or unfreeze modules, parameters that match a glob, or whole models."""
        named, models = self._runner.named_parameters(), self._runner.models
        parts = [name for name in names if name not in models]
        chosen = [named[key] for key in state_dicts.select(named, parts, "freeze")]
        chosen += [p for name in names if name in models for p in models[name].parameters()]
        for parameter in chosen:
            parameter.requires_grad_(trainable)
            parameter.grad = None

    @contextlib.contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Load the weights that are scored and exported, and put training's back afterwards."""
        if self._replaced is not None:
            yield
            return
        models = self._runner.models
        self._replaced = {name: state_dicts.snapshot(model) for name, model in models.items()}
        try:
            self._runner._load_evaluation_weights()
            # Put back only what was just replaced. A callback's changes inside the block stay.
            self._replaced = {
                name: state_dicts.differing(self._replaced[name], model.state_dict())
                for name, model in models.items()
            }
            yield
        finally:
            for name, model in models.items():
                state_dicts.overwrite(model, self._replaced[name])
            self._replaced = None

    def replace(self, states: Mapping[str, state_dicts.Weights]) -> None:
        """Load these weights permanently, even inside `for_evaluation`."""
        for name, state in states.items():
            state_dicts.overwrite(self._runner.models[name], state)
            if self._replaced is not None:
                self._replaced[name] = {}
        self._runner.extensions.call("after_load_weights")
