"""Loads the weights that a new run starts from, and tells what came from the file."""

from dataclasses import asdict, dataclass, replace

from torch import nn

from compressai_runner.codecs.learned.trials.range_check import check_range
from compressai_runner.config.schema import InitConfig, validate
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.models.restoring import restored
from compressai_runner.models.weights.choosing import Candidates, Choice
from compressai_runner.models.weights.own_keys import keys_in
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.models.weights.transfer import Transfer, old_names, transfer
from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.image import ImageTask
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.start import Start
from compressai_runner.training.state import saved_weights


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


def load_first_weights(runner: Runner, start: Start) -> FirstWeights | None:
    """Load the main model as `init` allows, and strictly any others that it does not skip."""
    init, source, found = validate(InitConfig, runner.settings.init, "init"), str(start.path), None
    states = saved_weights(runner, start.checkpoint, start.path)
    others = [name for name in states if runner.models[name] is not runner.model_module]
    skipped = set(init.skip).intersection(others)
    init.skip = [name for name in init.skip if name not in skipped]
    for name, saved in states.items():
        model = runner.models[name]
        if name in others:
            if name not in skipped:
                _load_further_model(name, model, Candidates(saved, source), source)
            continue
        wanted = old_names(model.state_dict(), init.rename)
        choice = Candidates(saved, source, init.key, "init.key=").choose(wanted)
        done = transfer(model, choice.weights, init, source)
        found = FirstWeights(replace(choice, weights={}), done)
    _check_pixel_range(runner, start)
    return found


def _check_pixel_range(runner: Runner, start: Start) -> None:
    task = getattr(runner, "task", None)
    # A user's task or runner may scale the pixels by itself.
    is_built_in = all(is_of_this_package(type(each)) for each in (task, runner))
    if not (is_built_in and isinstance(task, ImageTask)):
        return
    recorded = keys_in(start.checkpoint).get("pixel_range")
    if recorded and task._arguments.pixel_range.is_usual:
        message = f"the weights in {start.path} were trained on another. Set it to {recorded}."
        raise InputError(message, "task.pixel_range")
    with rng.preserved(runner.engine.device), restored([task.model], keep_new=True):
        check_range(task._trial_codec(), str(start.path), "Add 'task.pixel_range={}'.")


def _load_further_model(name: str, model: nn.Module, saved: Candidates, source: str) -> None:
    try:
        load_weights(model, saved.choose(model.state_dict()).weights, source)
    except InputError as error:
        cure = f"To start it anew instead, add 'init.skip=[{name}]'."
        raise InputError(f"{error}\n{cure}", f"models.{name}") from None
