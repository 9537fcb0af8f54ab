"""Loads the weights that a new run starts from, and tells what came from the file."""

from dataclasses import asdict, dataclass, replace

from compressai_runner.config.schema import InitConfig, validate
from compressai_runner.models.choosing import Candidates, Choice
from compressai_runner.models.transfer import Transfer, old_names, transfer
from compressai_runner.models.weights import load_weights
from compressai_runner.support.console import say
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
    """Load the main model as `init` allows, and any others that the file has strictly."""
    init, source, found = validate(InitConfig, runner.settings.init, "init"), str(start.path), None
    for name, saved in saved_weights(runner, start.checkpoint, start.path).items():
        if (model := runner.models[name]) is not runner.model_module:
            load_weights(
                model, Candidates(saved, source).choose(model.state_dict()).weights, source
            )
            continue
        wanted = old_names(model.state_dict(), init.rename)
        choice = Candidates(saved, source, init.key, "init.key=").choose(wanted)
        done = transfer(model, choice.weights, init, source)
        found = FirstWeights(replace(choice, weights={}), done)
    return found
