"""Measures how many steps the linear start saves, and whether a long run ends any worse with it.

    python tools/linear_start.py --photos PHOTOS --kodak KODAK [--only PART...]

Both starts get the default recipe, each at a tuned learning rate. Every figure is the
Kodak loss of a whole run, since the schedule spans the run. Runs are kept in --out, so that the
work can be done in parts. It takes about two hours on one core.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from benchmark_runs import build_model, kodak_loss
from recent_model import RecentCodec

LMBDA = 0.013
RECENT = f"{Path(__file__).with_name('recent_model.py')}:RecentCodec"
MODELS: dict[str, dict[str, Any]] = {
    "hyperprior": {"type": "bmshj2018-hyperprior", "N": 48, "M": 128},
    "mbt2018": {"type": "mbt2018", "N": 48, "M": 96},
    "cheng2020-anchor": {"type": "cheng2020-anchor", "N": 48},
    "elic": {"type": "elic2022-official", "N": 48, "M": 96, "groups": [8, 8, 16, 64]},
    "recent": {"type": RECENT, "N": 32, "M": 96},
}
#: The usual start's steps, the linear start's, and those at which the learning rates are tried.
USUAL, LINEAR, TUNING = 2000, (50, 200), 200
FIRST, LONG = "hyperprior", 24_000
RATES = (2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3)


class Runs:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def loss(self, model: str, start: str, steps: int, lr: float, seed: int = 0) -> float:
        """Return the Kodak loss of that run, which is trained unless --out has it."""
        name = f"{model}-{start}-{steps}-lr{lr}-seed{seed}"
        if not (score := self.options.out / f"{name}.json").exists():
            train = {"path": str(self.options.photos.resolve()), "crop": 128, "batch_size": 3}
            config = {
                "name": name,
                "root": str(self.options.out),
                "seed": seed,
                "steps": steps,
                "model": MODELS[model],
                "init": {"transforms": "klt"} if start == "klt" else {},
                "task": {"lmbda": LMBDA},
                "loaders": {"train": train | {"cache": True}},
                "optimizers": {"net": {"lr": lr}},
                "loggers": {"aim": None, "tensorboard": None},
            }
            (file := self.options.out / f"{name}.yaml").write_text(json.dumps(config))
            command = [sys.executable, "-m", "compressai_runner", "train", "--config", file]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            score.write_text(json.dumps(self._score(model, self.options.out / name)))
            print(f"{name}: {score.read_text()}", file=sys.stderr)
        return json.loads(score.read_text())

    def _score(self, model: str, run: Path) -> float:
        spec = MODELS[model]
        net = RecentCodec(spec["N"], spec["M"]) if model == "recent" else build_model(spec)
        checkpoint = torch.load(run / "checkpoints/last.pt", weights_only=True)
        net.load_state_dict(checkpoint["models"]["model"])
        return kodak_loss(net, self.options.kodak, LMBDA)

    def best_rate(self, model: str, start: str, steps: int) -> float:
        """Go from 2e-3 to whichever of its neighbours is better, until neither is."""
        at = RATES.index(2e-3)
        while True:
            near = range(max(0, at - 1), min(len(RATES), at + 2))
            best = min(near, key=lambda place: self.loss(model, start, steps, RATES[place]))
            if best == at:
                return RATES[at]
            at = best

    def sooner(self, model: str) -> list[str]:
        """Return the table's row for each seed.

        Only the first model's usual start is tuned at full length. The others' linear start takes
        the first one's learning rate, and is tuned only if that falls short.
        """
        is_first, rows = model == FIRST, []
        usual_rate = self.best_rate(model, "usual", USUAL if is_first else TUNING)
        linear_rate = self.best_rate(FIRST, "klt", TUNING)
        if self.loss(model, "klt", TUNING, linear_rate) > self.loss(
            model, "usual", USUAL, usual_rate
        ):
            linear_rate = self.best_rate(model, "klt", TUNING)
        for seed in range(3 if is_first else 1):
            goal = self.loss(model, "usual", USUAL, usual_rate, seed)
            losses = [self.loss(model, "klt", steps, linear_rate, seed) for steps in LINEAR]
            cells = [f"{model}, seed {seed}", f"{goal:.3f} ({usual_rate})"]
            cells += [f"{', '.join(f'{each:.3f}' for each in losses)} ({linear_rate})"]
            rows.append(f"| {' | '.join(cells)} | {_fewer(goal, losses)} |")
        return rows

    def long(self) -> str:
        usual, linear = (self.loss(FIRST, start, LONG, 1e-3) for start in ("usual", "klt"))
        return f"After {LONG:,} steps: {linear:.3f} against {usual:.3f} ({linear / usual - 1:+.1%})"


def _fewer(goal: float, losses: list[float]) -> str:
    """Say how many times fewer steps reach the goal, if the entropy model's count as whole ones.

    A short run spends as many steps on those as on training.
    """
    enough = [steps for steps, loss in zip(LINEAR, losses, strict=True) if loss <= goal]
    return f"at least {USUAL / (2 * enough[0]):.0f}x" if enough else "not reached"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--kodak", type=Path, required=True, help="the 24 PNGs")
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "long"], default=[*MODELS, "long"])
    parser.add_argument("--out", type=Path, default=Path("runs/linear-start"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runs = Runs(options)
    steps = ", ".join(map(str, LINEAR))
    print(f"| Model | Usual start, {USUAL:,} steps | Linear start, {steps} steps | Fewer steps |")
    print("|---|---|---|---|")
    for part in options.only:
        print(*(["", runs.long()] if part == "long" else runs.sooner(part)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
