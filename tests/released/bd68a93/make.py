"""How commit bd68a93 wrote this folder. It is a record: no test runs it, and it needs that commit.

    git archive --prefix=old/ bd68a93 | tar -x -C /tmp  # and install what that depends on
    mkdir /example && cp *.py *.yaml /example && cd /example
    PYTHONPATH=/tmp/old OMP_NUM_THREADS=1 python make.py

`recorded/` has what that commit made of the stored files: pixels, scores and continued runs.
"""

import contextlib
import json
import lzma
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
from PIL import Image, ImageDraw

from compressai_runner import bd_rate, evaluate, export, load_config, run_config, run_sweep
from compressai_runner.cli import main
from compressai_runner.codecs.learned import model_codec

FACTORIZED = "model={type: bmshj2018-factorized, N: 4, M: 6}"
#: For each bundle, what its run has other than finished.yaml. The runs are not kept.
RUNS = {
    "plain": (FACTORIZED,),
    "padded": (
        "model={type: bmshj2018-hyperprior, N: 4, M: 6}",
        "task={pad_side: bottom-right, pad_mode: reflect, pad_min: 128}",
    ),
    "context": ("model={type: mbt2018, N: 4, M: 6}",),
    "levels": (
        "model={type: bmshj2018-hyperprior-vbr, N: 4, M: 6}",
        "task={type: variable_rate, levels: [0, 3, 7]}",
    ),
    "lapped": (
        "model={type: lapped-dct-vbr, N: 2, M: 96}",
        "task={type: variable_rate, levels: [0, 2, 4, 6], pad_mode: edge}",
    ),
    "signed": (
        FACTORIZED,
        "task={channels: 1, peak: [-2000, 3000]}",
        "loaders.train.path=signed",
    ),
    "floats": (
        FACTORIZED,
        "task={channels: 5, peak: [0.0, 100.0]}",
        "loaders.train.path=floats",
    ),
    "code": ("model.ending=Identity", "task.compress={gain: 2.0}"),
    "video": (
        "model={type: old_video.Small, width: 4}",
        "task={type: video, intra_period: 2, matrix: bt601}",
        "loaders.train={frames: 2, crop: 128, batch_size: 1}",
        "steps=150",
    ),
}
#: The arguments of `encode` for each coded file, after the bundle that its name starts with.
CODED = {
    "plain-portable": "shapes.png",
    "plain-own": "shapes.png --coder own",
    "padded-portable": "shapes.png",
    "padded-shifted": "shapes.png",
    "context-portable": "shapes.png",
    "context-fast": "shapes.png --coder fast",
    "context-own": "shapes.png --coder own",
    "levels-whole": "shapes.png --level 3",
    "levels-between": "shapes.png --level 5.5",
    "lapped-fitted": "shapes.png --max-bytes 250",
    "signed-portable": "signed.tif",
    "floats-portable": "floats.tif",
    "code-portable": "shapes.png",
    "env-portable": "shapes.png",
    "named-portable": "shapes.png",
    "video-portable": "clip.y4m",
    "edged-deep": "deep_24x16_10bit_444.yuv --coder own --intra-period 0 --colour-range limited",
}
OPENING = {"code": "--run-code", "video": "--run-code", "edged": "--run-code"}
OPENING |= dict.fromkeys(["named", "env"], "--model old_net.Net")


def shapes(seed, width, height):
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), tuple(random.integers(256, size=3)))
    for _ in range(8):
        x, y, radius = random.integers((width, height, min(width, height) // 3))
        gray = random.integers(200)
        colour = tuple(gray + random.integers(56, size=3))
        ImageDraw.Draw(image).circle((x, y), radius + 6, colour)
    return image


def write_inputs():
    for folder in ("shapes/train", "shapes/test", "signed", "floats", "bundles", "coded"):
        Path(folder).mkdir(parents=True)
    for n in range(8):
        shapes(n, 128, 128).save(f"shapes/train/{n}.png")
    for n in range(2):
        shapes(10 + n, 176, 168).save(f"shapes/test/{n}.png")
    shapes(20, 56, 40).save("shapes.png")
    sizes = {f"/{n}.tif": (64, 64) for n in range(8)} | {".tif": (40, 24)}
    for n, (ending, size) in enumerate(sizes.items()):
        pixels = np.asarray(shapes(30 + n, *size), np.float32) / 255
        signed = (pixels[..., 0] * 5000 - 2000).astype(np.int16)
        tifffile.imwrite(f"signed{ending}", signed, compression="zlib")
        bands = {"photometric": "minisblack", "planarconfig": "contig", "compression": "zlib"}
        tifffile.imwrite(f"floats{ending}", pixels[..., [0, 1, 2, 1, 0]] * 100, **bands)
    scene = np.asarray(shapes(40, 56, 32).convert("YCbCr")).transpose(2, 0, 1)
    frames = [scene[:, :, 2 * n : 2 * n + 48] for n in range(3)]
    marked = [b"FRAME\n" + each[0].tobytes() + each[1:, ::2, ::2].tobytes() for each in frames]
    Path("clip.y4m").write_bytes(b"YUV4MPEG2 W48 H32 F25:1 Ip C420\n" + b"".join(marked))
    deep = np.stack(frames)[..., ::2, ::2].astype("<u2") * 3 + 128
    Path("deep_24x16_10bit_444.yuv").write_bytes(deep.tobytes())


def store_runs():
    run_config(load_config("finished.yaml"))
    run_sweep("study.yaml")
    for name in ("stopped", "staged"):
        with contextlib.suppress(SystemExit):
            run_config(load_config(f"{name}.yaml"))
    shutil.move("stored", "untouched")
    shutil.copytree("untouched", "stored")
    for name, more in {
        "finished": ["steps=304", "log_every=1"],
        "stopped": [],
        "staged": [],
    }.items():
        run_config(load_config(f"{name}.yaml", more))
        shutil.copy(f"stored/{name}/metrics.jsonl", f"recorded/{name}.jsonl")
    shutil.rmtree("stored")
    shutil.move("untouched", "stored")


def store_bundles():
    brief = ["root=spare", "loaders.valid=null", "loaders.infer=null"]
    for name, settings in RUNS.items():
        run_config(load_config("finished.yaml", [f"name={name}", *brief, *settings]))
        export(f"spare/{name}", f"bundles/{name}.bundle", with_code=name in ("code", "video"))
    export("spare/video", "bundles/edged.bundle", with_code=True, pad_mode="edge")
    export("spare/code", "bundles/named.bundle")
    export("stored/finished", "bundles/env.bundle")


def command(line):
    assert main(shlex.split(line)) == 0, line


def store_coded_files():
    scores = {}
    for name, words in CODED.items():
        kind, source = name.partition("-")[0], words.split()[0]
        bundle = f"bundles/{kind}.bundle {OPENING.get(kind, '')}"
        # Few images need a shift, so for one file the encoder is left no other choice.
        with mock.patch.object(model_codec, "SHIFTS", range(5 if "shifted" in name else 0, 64)):
            command(f"encode {bundle} {words.replace(source, f'{source} coded/{name}.bin')}")
        command(f"decode {bundle} coded/{name}.bin recorded/{name}{Path(source).suffix}")
        if kind not in scores:
            command(f"evaluate {bundle} --data {source} --workers 1 --out spare/{kind}.json")
            results = json.loads(Path(f"spare/{kind}.json").read_text())["results"]
            scores[kind] = {key: results[key] for key in results if "time" not in key}
    Path("recorded/scores.json").write_text(json.dumps(scores, indent=1))


def store_results():
    evaluate("bundles/lapped.bundle", "shapes/test", "result.json", workers=1)
    evaluate("jpeg:2,5,10,20", "shapes/test", "jpeg.json", workers=1)
    command("evaluate bundles/video.bundle --run-code --data clip.y4m --out video.json")
    rates = {test: bd_rate("jpeg.json", test).rate for test in ("result.json", "stored/study")}
    Path("recorded/bd-rates.json").write_text(json.dumps(rates, indent=1))


def tidy():
    """Drops logs, spare checkpoints and the report's page, and packs the long coding tables."""
    for folder in ("spare", "signed", "floats"):
        shutil.rmtree(folder)
    spare = ["*.log", "previous.pt", "study/*/checkpoints/best.pt", "report/*/**/[!.]*.*"]
    for file in [file for pattern in spare for file in Path("stored").rglob(pattern)]:
        file.unlink()
    for file in list(Path("bundles").iterdir()):
        Path(f"{file}.xz").write_bytes(lzma.compress(file.read_bytes()))
        file.unlink()


if __name__ == "__main__":
    os.environ["ENDING"] = "Sigmoid"
    Path("recorded").mkdir()
    write_inputs()
    store_runs()
    store_bundles()
    store_coded_files()
    store_results()
    tidy()
