"""The two contenders of benchmark.py. Each runs in a process of its own and writes what it saw."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch


class Clock:
    """Notes the time after every `window` steps, and the GPU memory held after the first step."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.marks: list[float] = []

    def tick(self, step: int) -> None:
        if step == 1 and torch.cuda.is_initialized():  # what follows comes again and again
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if step % self.window == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.marks.append(time.time())

    def report(self) -> dict[str, Any]:
        held = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else None
        return {"marks": self.marks, "memory": held}


def build_model(spec: dict[str, Any]) -> Any:
    import compressai.models  # noqa: F401
    from compressai.registry import MODELS

    return MODELS[spec["type"]](**{key: spec[key] for key in spec if key != "type"})


@torch.no_grad()
def kodak_loss(model: Any, folder: str, lmbda: float) -> float:
    """Stock CompressAI's own loss in float32, as a mean over the images, for both contenders."""
    from compressai.losses import RateDistortionLoss
    from PIL import Image
    from torchvision.transforms.functional import to_tensor

    device, losses = next(model.parameters()).device, []
    model.eval()
    for file in sorted(Path(folder).glob("*.png")):
        x = to_tensor(Image.open(file).convert("RGB"))[None].to(device)
        losses.append(RateDistortionLoss(lmbda)(model(x), x)["loss"].item())
    model.train()
    return sum(losses) / len(losses)


def baseline(job: dict[str, Any]) -> dict[str, Any]:
    """What CompressAI's example script does, as one long epoch. Scoring is off its clock."""
    from compressai.datasets import ImageFolder
    from compressai.losses import RateDistortionLoss
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision import transforms

    torch.manual_seed(0)
    crops = transforms.Compose([transforms.RandomCrop(job["crop"]), transforms.ToTensor()])
    photos = ImageFolder(job["photos"], crops)
    order = RandomSampler(photos, num_samples=job["steps"] * job["batch_size"])
    on_gpu = job["device"] == "cuda"
    loader = DataLoader(photos, job["batch_size"], sampler=order, num_workers=4, pin_memory=on_gpu)
    model, criterion = build_model(job["model"]).to(job["device"]), RateDistortionLoss(job["lmbda"])
    named = dict(model.named_parameters())
    net = torch.optim.Adam([named[n] for n in named if not n.endswith(".quantiles")], 1e-4)
    aux = torch.optim.Adam([named[n] for n in named if n.endswith(".quantiles")], 1e-3)
    clock, curve, scoring = Clock(job["window"]), [], 0.0
    for step, batch in enumerate(loader, 1):
        batch = batch.to(job["device"])
        net.zero_grad()
        aux.zero_grad()
        loss = criterion(model(batch), batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        net.step()
        model.aux_loss().backward()
        aux.step()
        if step % 10 == 0:
            print(step, loss.item())
        clock.tick(step)
        if step in job.get("score_at", ()):
            loss.item()  # waits for the device
            now = time.time()
            score = kodak_loss(model, job["kodak"], job["lmbda"])
            curve.append({"step": step, "seconds": now - job["began"] - scoring, "loss": score})
            scoring += time.time() - now
    return clock.report() | {"curve": curve}


class Observer:
    """A callback for the product. It ends a long run early, and times its logging."""

    def __init__(self, window: int, stop_at: int = 0) -> None:
        self.clock, self.stop_at = Clock(window), stop_at
        self.seen: dict[str, Any] = {"logging": 0.0, "stepping": 0.0}
        self._last: float | None = None

    def before_run(self, runner: Any) -> None:
        log = runner.log_metrics

        def timed(*args: Any, **kwargs: Any) -> None:
            start = time.time()
            log(*args, **kwargs)
            self.seen["logging"] += (time.time() - start) * (self._last is not None)

        runner.log_metrics = timed

    def after_step(self, runner: Any) -> None:
        self.clock.tick(runner.step)
        now = time.time()
        if self.clock.marks:
            self.seen["stepping"] += now - (self._last or now)
            self._last = now
        if runner.step == self.stop_at:
            runner.stop()

    def on_loader_end(self, runner: Any) -> None:
        self._last = None
        if runner.is_train_loader:
            resident = getattr(runner.loader, "resident_bytes", 0)
            self.seen |= self.clock.report() | {
                "resident": resident,
                "speedups": str(runner._step.speedups),
            }

    def after_run(self) -> None:
        self.seen["ended"] = time.time()


def product(job: dict[str, Any]) -> dict[str, Any]:
    """The train command, with every default logger and callback."""
    from compressai_runner import CALLBACKS
    from compressai_runner.cli import main

    observer = Observer(job["window"], job.get("stop_at", 0))
    CALLBACKS.register("observer")(lambda: observer)
    if main(["train", "--config", job["config"], "callbacks.observer={}"]):
        sys.exit(1)
    seen = observer.seen | {"seconds": time.time() - job["began"]}
    if job.get("score"):
        model = build_model(job["model"])
        file = Path(job["folder"], "checkpoints", "last.pt")
        model.load_state_dict(torch.load(file, weights_only=True)["models"]["model"])
        seen["loss"] = kodak_loss(model.to(job["device"]), job["kodak"], job["lmbda"])
    return seen


if __name__ == "__main__":
    contender = {"baseline": baseline, "product": product}[sys.argv[1]]
    Path(sys.argv[3]).write_text(json.dumps(contender(json.loads(sys.argv[2]))))
