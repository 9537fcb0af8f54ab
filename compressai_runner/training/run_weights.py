"""Freezes parameters, and swaps between the weights that train and those that are scored."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from compressai_runner.models.weights import state_dicts
from compressai_runner.models.weights.updating import make_codable
from compressai_runner.training.components import Components
from compressai_runner.training.hooks import Extensions


class RunWeights:
    """Changes the models' weights from outside the step."""

    def __init__(self, components: Components, extensions: Extensions) -> None:
        self._components, self._extensions = components, extensions
        #: The parameters that the settings froze, as opposed to code in mid-run.
        self.frozen_at_start: list[str] = []
        #: While the evaluation weights are in place: the training weights that they replaced.
        self._replaced: dict[str, state_dicts.Weights] | None = None

    def set_trainable(self, names: Collection[str], trainable: bool) -> None:
        """Freeze or unfreeze modules, parameters that match a glob, or whole models."""
        named, models = self._components.named_parameters(), self._components.models
        parts = [name for name in names if name not in models]
        chosen = [named[key] for key in state_dicts.select(named, parts, "freeze")]
        chosen += [p for name in names if name in models for p in models[name].parameters()]
        for parameter in chosen:
            parameter.requires_grad_(trainable)
            parameter.grad = None

    def load_for_evaluation(self) -> None:
        """Load the weights that are scored and exported, such as EMA's."""
        self._extensions.call("before_evaluation")
        if self._components.task is not None:
            for model in self._components.models.values():
                make_codable(model)

    @contextlib.contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Load those weights for a block, and put training's back afterwards."""
        if self._replaced is not None:
            yield
            return
        models = self._components.models
        self._replaced = {name: state_dicts.snapshot(model) for name, model in models.items()}
        try:
            self.load_for_evaluation()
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
            state_dicts.overwrite(self._components.models[name], state)
            if self._replaced is not None:
                self._replaced[name] = {}
        self._extensions.call("after_load_weights")
