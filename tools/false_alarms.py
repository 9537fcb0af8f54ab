"""Trains healthy runs whose loss is restless, and shows how near each came to a rollback.

    python tools/false_alarms.py TRAINING_PHOTOS VALIDATION_PHOTOS [--steps 2000] [--only PATTERN]

Small batches of small crops make the loss noisier than in a real run. The last rows ruin the
decoder by degrees instead, to show what is found.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
from typing import Any

import torch

from compressai_runner import CALLBACKS, RunError, load_config, run_config
from compressai_runner.store.run_folder import RunFolder


@CALLBACKS.register("nearness")
class Nearness:
    """Keeps the highest count of bad readings, of training and of validation.

    It also counts the epochs whose weights would have been found ruined, had the run ended there.
    """

    most = {"train": 0, "valid": 0, "weights": 0}  # noqa: RUF012

    def after_step(self, runner: Any) -> None:
        for name, history in runner._session.guard.watchdog.histories.items():
            self.most[name] = max(self.most[name], history.excess)

    after_run = after_step

    def after_checkpoint(self, runner: Any) -> None:
        self.most["weights"] += runner._session.guard._probe.last_good < runner.step


@CALLBACKS.register("hard_batches")
class HardBatches:
    """Makes every 97th batch, and five in a row at each 500th, pure noise."""

    def input_proc(self, batch: Any, runner: Any) -> Any:
        if runner.is_train_loader and (runner.step % 97 == 0 or runner.step % 500 > 494):
            return torch.rand_like(batch.float())
        return None


@CALLBACKS.register("raise_lambda")
class RaiseLambda:
    def before_step(self, runner: Any) -> None:
        if runner.step == runner.total_steps // 2:
            runner.task.criterion.lmbda *= 50


@CALLBACKS.register("ruin")
class Ruin:
    def __init__(self, by: float, step: int) -> None:
        self.by, self.step = by, step

    def before_step(self, runner: Any) -> None:
        if runner.step == self.step and not runner._session.guard.recovery.rollbacks:
            for parameter in runner.model_module.g_s.parameters():
                parameter.data.mul_(self.by)


def cases(steps: int, root: str) -> dict[str, list[str]]:
    vbr = ["model={type: bmshj2018-hyperprior-vbr, N: 16, M: 24}", "task={type: variable_rate}"]
    trained, third = f"init_from={root}/0", steps // 3
    stages = f"a: {{steps: {third}}}, b: {{steps: {third}, task: {{lmbda: 0.18}}}}"
    stages += f", c: {{steps: {third}, task: {{type: adversarial}}}}"

    def ruin(by: float, step: int) -> str:
        return f"callbacks.ruin={{by: {by}, step: {step}}}"

    late = steps * 3 // 4 + 20
    return {
        "The default recipe": [],
        "Batches of one crop": ["loaders.train.batch_size=1"],
        "Adam at 1e-3, no schedule": [
            "optimizers.net={type: adam, lr: 1e-3}",
            "schedulers.net=null",
        ],
        "Batches of pure noise now and then": ["callbacks.hard_batches={}"],
        "Stages: lambda times 50, then adversarial": ["steps=null", f"stages={{{stages}}}"],
        "Lambda times 50 in mid-run": ["callbacks.raise_lambda={}"],
        "Variable rate, all levels": vbr,
        "Variable rate, the two end levels": [*vbr, "task.levels=[0,7]"],
        "Adversarial, from scratch": ["task={type: adversarial}"],
        "Adversarial fine-tuning, weight 1": [trained, "task={type: adversarial, weight: 1}"],
        "Fine-tuning to a target of 2 bpp": [trained, "task.target_bpp=2"],
        "Fine-tuning to a target of 0.05 bpp": [trained, "task.target_bpp=0.05"],
        "Overfitting one photo": ["loaders.train.limit=1"],
        "Overfitting one photo, stopped early": [
            *("loaders.train.limit=1", "callbacks.early_stop.patience=1")
        ],
        "Fine-tuning to 50 times the lambda": [trained, "task.lmbda=0.18"],
        "Fine-tuning to a 20th of the lambda": [trained, "task.lmbda=0.00018"],
        "Fine-tuning to MS-SSIM": [
            *(trained, "task={lmbda: 8.73, distortion: ms-ssim}", f"steps={steps // 10}"),
            *("loaders.train.crop=192", "loaders.valid.crop=192"),
        ],
        "Fine-tuning with a new decoder": [trained, "init.skip=[g_s]"],
        **{f"Fine-tuning for {n} steps": [trained, f"steps={n}"] for n in (1, 3, 10, 30)},
        **{f"From scratch for {n} steps": [f"steps={n}"] for n in (1, 3, 10)},
        **{f"Ruined: g_s times {by}": [ruin(by, late)] for by in (1.1, 1.5, 2, 4)},
        "Ruined in the last step: g_s times 2": [ruin(2, steps), "loaders.valid=null"],
        "Ruined fine-tuning for 20 steps: g_s times 1.13": [trained, "steps=20", ruin(1.13, 10)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--only", default="", help="a pattern in the names of the rows to run")
    given = parser.parse_args()
    root, false_alarms = tempfile.mkdtemp(prefix="false-alarms-"), 0
    usual = [f"root={root}", f"steps={given.steps}", "steps_per_epoch=100", "log_every=1"]
    usual += ["model={type: bmshj2018-hyperprior, N: 16, M: 24}", "callbacks.nearness={}"]
    usual += [f"loaders.train={{path: {given.train}, crop: 64, batch_size: 4}}"]
    usual += [f"loaders.valid={{path: {given.valid}, crop: 128, limit: 4}}", "loaders.infer=null"]
    usual += ["loggers={aim: null, tensorboard: null, csv: null}"]
    counts = "Most bad steps, of 20 | Bad validations, of 2 | Epochs with bad weights"
    print(f"| Run | {counts} | Rollbacks | Last PSNR |\n|---|---|---|---|---|---|")
    for number, (name, keys) in enumerate(cases(given.steps, root).items()):
        if number and not re.search(given.only, name):
            continue
        Nearness.most, psnr = dict.fromkeys(Nearness.most, 0), "stopped"
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(RunError):
            runner = run_config(load_config("quickstart", [*usual, f"name={number}", *keys]))
            psnr = f"{runner.epoch_metrics.get('valid', runner.epoch_metrics['train'])['psnr']:.1f}"
        rollbacks = len(RunFolder(f"{root}/{number}").read_record()["rollbacks"])
        false_alarms += 0 if name.startswith("Ruined") else rollbacks
        most = " | ".join(map(str, Nearness.most.values()))
        print(f"| {name} | {most} | {rollbacks} | {psnr} |", flush=True)
    sys.exit(f"{false_alarms} false alarms; the runs are in {root}" if false_alarms else 0)


if __name__ == "__main__":
    main()
