"""Loads the weights that a new run starts from, and tells what came from the file."""

from dataclasses import asdict, dataclass, replace

from torch import nn

from compressai_runner.config.schema import InitConfig, Settings, validate
from compressai_runner.models.restoring import restored
from compressai_runner.models.weights.choosing import Candidates, Choice
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.models.weights.transfer import Transfer, old_names, transfer
from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.training.checkpoints.snapshots import saved_weights
from compressai_runner.training.checkpoints.start import Start
from compressai_runner.training.components import Components


@dataclass(frozen=True)
class FirstWeights:
    """Holds what there is to say about the main model's weights, once train.log is open."""

    choice: Choice
    transfer: Transfer

    def announce(self) -> None:
        self.choice.announce()
        for line in self.transfer.lines():
            say(f"  {line}")

    def record(self) -> dict[str, object]:
        return {"init": asdict(self.transfer)}


def load_first_weights(
    components: Components, start: Start, settings: Settings
) -> FirstWeights | None:
    """Load the main model as `init` allows, and strictly any others that it does not skip."""
    init, source, found = validate(InitConfig, settings.init, "init"), str(start.path), None
    models, task = components.models, components.task
    states = saved_weights(list(models), start.checkpoint, start.path)
    others = [name for name in states if models[name] is not components.main_model]
    skipped = set(init.skip).intersection(others)
    init.skip = [name for name in init.skip if name not in skipped]
    for name, saved in states.items():
        model = models[name]
        if name in others:
            if name not in skipped:
                _load_further_model(name, model, Candidates(saved, source), source)
            continue
        wanted = old_names(model.state_dict(), init.rename)
        choice = Candidates(saved, source, init.key, "init.key=").choose(wanted)
        done = transfer(model, choice.weights, init, source)
        found = FirstWeights(replace(choice, weights={}), done)
    if task is not None and not components.has_own_runner:  # which may scale the pixels by itself
        with rng.preserved(components.engine.device), restored(models.values(), keep_new=True):
            task.check_weights(start.checkpoint, source)
    return found


def _load_further_model(name: str, model: nn.Module, saved: Candidates, source: str) -> None:
    try:
        load_weights(model, saved.choose(model.state_dict()).weights, source)
    except InputError as error:
        cure = f"To start it anew instead, add 'init.skip=[{name}]'."
        raise InputError(f"{error}\n{cure}", f"models.{name}") from None
