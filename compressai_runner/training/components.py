"""What a run trains with: its engine, loaders, models, optimisers and task."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from compressai_runner.models.weights.state_dicts import unwrap
from compressai_runner.tasks.task import Task
from compressai_runner.training.engine import Engine
from compressai_runner.training.updater import Updater


class Components:
    """Holds a run's objects, which `runners/assembly.py` builds.

    `model`, `criterion`, `optimizer` and `scheduler` are each one object, or several by name, as in
    Catalyst. A user's callback may replace them in mid-run, so parts read them at each use.
    """

    engine: Engine
    updater: Updater
    loaders: dict[str, Any]
    model: Any = None
    criterion: Any = None
    optimizer: Any = None
    scheduler: Any = None
    #: None in a plain `BaseRunner`.
    task: Task | None = None
    #: The class or function that the main model was built by, or else the model.
    factory: Any = None
    #: Whether the runner's class is a user's, and which of the step methods it has overridden.
    has_own_runner = False
    overridden: frozenset[str] = frozenset()

    @property
    def models(self) -> dict[str, nn.Module]:
        return {name: unwrap(model) for name, model in by_name(self.model, "model").items()}

    @property
    def main_model(self) -> Any:
        return main_of(self.models)

    @property
    def criteria(self) -> dict[str, Any]:
        return by_name(self.criterion, "loss")

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return by_name(self.optimizer, "net")

    @property
    def schedulers(self) -> dict[str, Any]:
        return by_name(self.scheduler, "net")

    @property
    def training_loaders(self) -> dict[str, Any]:
        return {name: each for name, each in self.loaders.items() if name.startswith("train")}

    @property
    def trains(self) -> bool:
        """Whether this is a run with steps and checkpoints, or one that only scores weights."""
        return bool(self.training_loaders)

    @property
    def has_built_in_step(self) -> bool:
        """Whether a training step is ours, which minimises the task's loss."""
        return self.task is not None and not self.overridden & {"train_step", "handle_batch"}

    @property
    def has_all_weights(self) -> bool:
        """Whether there is no lazy layer that still waits for its first batch."""
        states = (model.state_dict(keep_vars=True) for model in self.models.values())
        return not any(is_lazy(value) for state in states for value in state.values())

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """List the main model's parameters by their own names, and others' after their model's."""
        main = self.main_model
        return {
            key: parameter
            for name, model in self.models.items()
            for key, parameter in model.named_parameters("" if model is main else name)
        }

    def frozen_names(self) -> list[str]:
        return [key for key, value in self.named_parameters().items() if not value.requires_grad]


def by_name(components: Any, default: str) -> dict[str, Any]:
    """Return one component, or several by name, as a mapping. A `type` key marks one's config."""
    if isinstance(components, Mapping) and "type" not in components:
        return {name: value for name, value in components.items() if value is not None}
    return {} if components is None else {default: components}


def main_of(models: Mapping[str, Any]) -> Any:
    """Return the one that is called `model`, or else the first."""
    return models["model"] if "model" in models else next(iter(models.values()))
