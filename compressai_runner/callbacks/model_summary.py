"""Reports each model's size and layers at the start of a run."""

from compressai_runner.callbacks.base import Callback, Runner
from compressai_runner.callbacks.provenance import record_text
from compressai_runner.models.statistics import count_parameters, listing, summary
from compressai_runner.support.console import say


class ModelSummary(Callback):
    """Prints each model's size, and lists its layers in `model.txt`.

    Args:
        full: Whether to print the list of layers on the console too.
    """

    def __init__(self, full: bool = False) -> None:
        super().__init__()
        self.full = full

    def on_experiment_start(self, runner: Runner) -> None:
        for name, model in runner.models.items():
            say(f"{name}: {listing(model) if self.full else summary(model)}")
        text = "\n".join(f"{name}: {listing(model)}" for name, model in runner.models.items())
        record_text(runner, "model.txt", text)
        runner.log_hparams({"stats": {"num_params": count_parameters(runner.model_module)}})
