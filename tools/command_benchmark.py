"""Times each command, its Python twin and CompressAI's own tool, on a small and a large input.

Each is a whole process on one thread, with empty caches. It prints a table of CPU seconds, with the
wall clock's in brackets. docs/benchmarks.md has the method.
"""

import argparse
import compileall
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

import compressai_runner

TOOLS = Path(__file__).resolve().parent
PACKAGE = Path(compressai_runner.__file__).parent
ARCHITECTURE, LARGE_MODEL = "bmshj2018-hyperprior", "large_model.Large"
QUALITIES, MANY = "20,40,60,80", 12

# CompressAI's examples are not installed with it. These do what they do, as plain scripts.
PLAIN_TRAIN = """
import sys, torch
from compressai.datasets import ImageFolder
from compressai.losses import RateDistortionLoss
from compressai.optimizers import net_aux_optimizer
from torchvision.transforms import Compose, RandomCrop, ToTensor
{build}
data = ImageFolder({root!r}, Compose([RandomCrop({crop}), ToTensor()]), split="many")
adam = {{"type": "Adam", "lr": 1e-4}}
optimizers = net_aux_optimizer(model, {{"net": adam, "aux": adam}})
for step in range({steps}):
    x = data[step % len(data)][None]
    model.zero_grad()
    (RateDistortionLoss(0.013)(model(x), x)["loss"] + model.aux_loss()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    for optimizer in optimizers.values():
        optimizer.step()
torch.save([model.state_dict(), optimizers["net"].state_dict()], "checkpoint.pth")
"""
PLAIN_CODEC = """
import pickle, torch, torch.nn.functional as F
from pathlib import Path
from compressai.ops import compute_padding
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor
{build}
model.load_state_dict(torch.load({bundle!r})["state_dict"])
model.eval()
torch.set_grad_enabled(False)
for file in Path({inputs!r}).iterdir():
    if file.suffix != ".bin":
        x = to_tensor(Image.open(file).convert("RGB"))[None]
        pad, crop = compute_padding(*x.shape[2:], min_div={multiple})
        Path(file.stem + ".bin").write_bytes(pickle.dumps((model.compress(F.pad(x, pad)), crop)))
    else:
        coded, crop = pickle.loads(file.read_bytes())
        x_hat = model.decompress(coded["strings"], coded["shape"])["x_hat"]
        to_pil_image(F.pad(x_hat, crop)[0]).save(file.stem + ".png")
"""
TWIN_CODEC = """from pathlib import Path
codec = load_bundle({bundle!r}, model={model!r})
for file in Path({inputs!r}).iterdir():
    is_coded = file.suffix == ".bin"
    made = codec.decode_file(file.read_bytes()) if is_coded else codec.encode_file(file).data
    Path(file.stem + (".png" if is_coded else ".bin")).write_bytes(made)
"""


@dataclass(frozen=True)
class Row:
    """One job, as the words after `python` for each side. The rows that it `needs` run first."""

    name: str
    given: str
    command: list[str]
    twin: list[str] | None = None
    theirs: list[str] | None = None
    needs: tuple[str, ...] = ()


def command(*words: object) -> list[str]:
    return ["-m", "compressai_runner", *map(str, words)]


def twin(code: str) -> list[str]:
    names = [name for name in compressai_runner.__all__ if f"{name}(" in code]
    return ["-c", f"from compressai_runner import {', '.join(names)}\n{code}"]


def tool(name: str, *words: object) -> list[str]:
    return ["-m", f"compressai.utils.{name}", *map(str, words)]


class Jobs:
    """Makes the rows. A side works in `work/ROW/SIDE`, where later rows find what it wrote."""

    def __init__(self, work: Path, photos: list[Path], width: int) -> None:
        self.work, self.width = work, width
        for name, count in (("one", 1), ("many", MANY)):
            (work / name).mkdir()
            for photo in photos[:count]:
                shutil.copy(photo, work / name)
        self.sets = {"small": (work / "one", "1 photo"), "large": (work / "many", f"{MANY} photos")}

    def made(self, row: str, name: str = "", side: str = "command") -> str:
        return str(self.work / row / side / name)

    def build(self, size: str) -> str:
        if size == "paper":
            return f"from large_model import Large\nmodel = Large({self.width})"
        return "from compressai.models import ScaleHyperprior\nmodel = ScaleHyperprior(128, 192)"

    def config(self, name: str, model: dict, steps: int, crop: int = 128, **more: object) -> str:
        train = {"path": str(self.work / "many"), "crop": crop, "batch_size": 1}
        keys = {"name": "run", "steps": steps, "model": model, "loaders": {"train": train}}
        (file := self.work / f"{name}.yaml").write_text(yaml.safe_dump(keys | more))
        return str(file)

    def training(self) -> list[Row]:
        small = {"type": ARCHITECTURE, "N": 128, "M": 192}, 10, 128, 64
        paper = {"type": LARGE_MODEL, "width": self.width}, 2, 256, 128
        rows = []
        for size, (model, steps, crop, multiple) in {"small": small, "paper": paper}.items():
            task = {"lmbda": 0.013, "pad_multiple": multiple}
            file, run = self.config(size, model, steps, crop, task=task), f"train-{size}"
            plain = PLAIN_TRAIN.format(
                build=self.build(size), root=str(self.work), crop=crop, steps=steps
            )
            label = "hyperprior" if size == "small" else "large model"
            ours = command("train", "--config", file), twin(f"run_config(load_config({file!r}))")
            rows.append(Row(run, f"{label}, {steps} steps", *ours, ["-c", plain]))
            folder = self.made(run, "runs/run")
            ours = command("export", folder, "--out", "b"), twin(f"export({folder!r}, 'b')")
            update = tool("update_model", self.made(f"export-{size}", "b"), "-n", "updated")
            theirs = [*update, "-a", ARCHITECTURE] if size == "small" else None
            rows.append(Row(f"export-{size}", label, *ours, theirs, (run,)))
        return rows

    def coding(self) -> list[Row]:
        rows, paper = [], (self.work / "one", "1 photo, large model")
        for size, (photos, label) in (self.sets | {"paper": paper}).items():
            export = "export-paper" if size == "paper" else "export-small"
            model, multiple = (LARGE_MODEL, 128) if size == "paper" else (None, 64)
            keys = {"bundle": (bundle := self.made(export, "b")), "multiple": multiple}
            flags, encode = ["--model", model] if model else [], f"encode-{size}"
            for name, needed, inputs, plain_inputs in (
                ("encode", export, str(photos), str(photos)),
                ("decode", encode, self.made(encode, "out"), self.made(encode, side="theirs")),
            ):
                plain = PLAIN_CODEC.format(build=self.build(size), inputs=plain_inputs, **keys)
                code = TWIN_CODEC.format(model=model, inputs=inputs, **keys)
                ours = command(name, bundle, inputs, "out/", *flags), twin(code)
                rows.append(Row(f"{name}-{size}", label, *ours, ["-c", plain], (needed,)))
        return rows

    def scoring(self) -> list[Row]:
        rows, bundle = [], self.made("export-small", "b")
        for size, (photos, label) in self.sets.items():
            learned = tool("eval_model", "checkpoint", photos, "-a", ARCHITECTURE, "-p", bundle)
            jpeg = tool("bench", "jpeg", photos, "-q", QUALITIES, "-j", 1)
            for name, source, theirs, needs in (
                ("evaluate", bundle, learned, ("export-small",)),
                ("evaluate-jpeg", f"jpeg:{QUALITIES}", jpeg, ()),
            ):
                flags = "--data", photos, "--out", "r.json", "--workers", 1
                code = f"evaluate({source!r}, {str(photos)!r}, 'r.json', workers=1)"
                ours = command("evaluate", source, *flags), twin(code)
                rows.append(Row(f"{name}-{size}", label, *ours, theirs, needs))
            needs = (f"evaluate-jpeg-{size}",)
            result = self.made(*needs, "r.json")
            ours = command("bdrate", "webp", result), twin(f"bd_rate('webp', {result!r})")
            rows.append(Row(f"bdrate-{size}", f"{label}, measuring WebP", *ours, None, needs))
            code = f"report([{result!r}], None, 'out')"
            theirs = tool("plot", "-f", result, "-o", "plot.pdf")
            ours = command("report", result, "--out", "out"), twin(code)
            rows.append(Row(f"report-{size}", label, *ours, theirs, needs))
        ours = command("bdrate", "vtm", "elic"), twin("bd_rate('vtm', 'elic')")
        return [*rows, Row("bdrate-published", "2 curves", *ours)]

    def others(self) -> list[Row]:
        tiny, held_out = {"type": ARCHITECTURE, "N": 16, "M": 24}, str(self.work / "one")
        file = self.config("study", tiny, 10, sweep={"task.lmbda": [0.005, 0.02]})
        infer = f"loaders.infer.path={held_out}"
        sweep = command("sweep", "--config", file, infer), twin(f"run_sweep({file!r}, [{infer!r}])")
        root, needs = self.made("sweep", "runs"), ("sweep",)
        doctor = command("doctor", "--config", self.config("doctor", tiny, 10))
        return [
            Row("sweep", "2 small members", *sweep),
            Row(
                "runs",
                "that study",
                command("runs", root),
                twin(f"list_runs({root!r})"),
                None,
                needs,
            ),
            Row("rebuild", "that study", command("rebuild", root), needs=needs),
            Row("ui", "until it serves", command("ui", root, "--port", 0), needs=needs),
            Row("doctor", "a small model", doctor),
            Row("data", "the list of sets", command("data")),
        ]


@functools.cache
def timed(folder: Path, words: tuple[str, ...]) -> tuple[float, float]:
    """Run Python in a new folder. Return the CPU seconds, with its children's, and the wall's."""
    folder.mkdir(parents=True)
    paths = os.pathsep.join(map(str, (PACKAGE.parent, TOOLS)))
    cache = str(folder.with_suffix(".cache"))
    own = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    environment = os.environ | own | {"PYTHONPATH": paths, "XDG_CACHE_HOME": cache}
    start, said, served = time.perf_counter(), "", None
    with subprocess.Popen(
        [sys.executable, *words],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            said += line
            if "http://127.0.0.1:" in line and not served:
                served = time.perf_counter()
                process.terminate()
        _, status, usage = os.wait4(process.pid, 0)
    if status and not served:
        raise SystemExit(f"{folder} failed:\n{said}")
    return usage.ru_utime + usage.ru_stime, (served or time.perf_counter()) - start


def measure(row: Row, rows: dict[str, Row], work: Path, sides: list[str]) -> dict[str, tuple]:
    """Time some sides of a row, after those sides of earlier rows whose files they read."""
    for name in row.needs:
        reads_theirs = "theirs" in sides and row.name.startswith("decode")
        measure(rows[name], rows, work, ["command", "theirs"] if reads_theirs else ["command"])
    given = {side: words for side in sides if (words := getattr(row, side))}
    return {side: timed(work / row.name / side, tuple(words)) for side, words in given.items()}


def main() -> None:
    sides = ["command", "twin", "theirs"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--photos", type=Path, required=True, help=f"a folder with {MANY} PNGs or more")
    add("--rows", nargs="+", default=[""], help="how their names start, as in export decode-small")
    add("--sides", nargs="+", choices=sides, default=sides)
    add("--width", type=int, default=4, help="of the large model; 16 has 120 million parameters")
    arguments = parser.parse_args()
    if len(photos := sorted(arguments.photos.glob("*.png"))) < MANY:
        parser.error(f"{arguments.photos} has {len(photos)} PNGs, and {MANY} are needed")
    compileall.compile_dir(PACKAGE, quiet=1)  # as installing it does
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(work := Path(folder), photos, arguments.width)
        every = [*jobs.training(), *jobs.coding(), *jobs.scoring(), *jobs.others()]
        rows = {row.name: row for row in every}
        if not (chosen := [row for row in every if row.name.startswith(tuple(arguments.rows))]):
            parser.error(f"--rows names none of {', '.join(rows)}")
        print("| Job | Input | Command | Python | CompressAI | Command / CompressAI |")
        print("|---|---|---|---|---|---|")
        for row in [Row("import torch", "", ["-c", "import torch"]), *chosen]:
            found = measure(row, rows, work, arguments.sides)
            cells = ["{:.1f} ({:.1f})".format(*found[s]) if s in found else "" for s in sides]
            has_both = found.keys() >= {"command", "theirs"}
            ratio = f"{found['command'][0] / found['theirs'][0]:.2f}" if has_both else ""
            print(f"| {' | '.join([f'`{row.name}`', row.given, *cells, ratio])} |", flush=True)


if __name__ == "__main__":
    main()
