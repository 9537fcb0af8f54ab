"""Measures on a CPU what training in bf16 or fp16 costs at a high rate.

    python tools/precision.py --photos PHOTOS --kodak KODAK

It trains one model in each precision for each seed, and scores it on Kodak's real bitstreams.
Most CPUs have no half-precision units, so convolutions and matrix products are computed as a GPU's
tensor cores do: half-precision inputs, sums in float32, and a half-precision result. A run that was
stopped goes on. docs/benchmarks.md has the figures.
"""

import argparse
import statistics
from pathlib import Path

import torch
from compressai.layers import GDN
from compressai.models import MeanScaleHyperprior
from compressai.models.utils import conv, deconv
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from compressai_runner import CompressionRunner
from compressai_runner.models.speed import fast

LMBDA = 0.18
aten = torch.ops.aten


class WideLatent(MeanScaleHyperprior):
    """`mbt2018-mean` with one downsampling fewer: 96 latents for each block of 8x8 pixels.

    At the usual 16x16, a model that a CPU can train in minutes stays far below 36 dB.
    """

    def __init__(self, N: int = 32, M: int = 96) -> None:
        super().__init__(N, M)
        self.g_a = nn.Sequential(conv(3, N), GDN(N), conv(N, 2 * N), GDN(2 * N), conv(2 * N, M, 3))
        self.g_s = nn.Sequential(
            deconv(M, 2 * N, 3), GDN(2 * N, True), deconv(2 * N, N), GDN(N, True), deconv(N, 3)
        )
        self.h_s = nn.Sequential(
            deconv(N, N), nn.LeakyReLU(), deconv(N, N), nn.LeakyReLU(), conv(N, 2 * M, 3, 1)
        )


class TensorCores(TorchDispatchMode):
    PRODUCTS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket not in self.PRODUCTS or args[0].dtype.itemsize != 2:
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, lambda tensor: tensor.to(args[0].dtype), result)


class InHalfPrecision:
    def batch_context(self) -> TensorCores:
        return TensorCores()


def train(options: argparse.Namespace, precision: str, seed: int) -> tuple[float, float, float]:
    """Kodak's mean rate-distortion loss, bpp and PSNR."""
    runner = CompressionRunner()
    runner.train(
        model=WideLatent,
        task={"type": "image", "lmbda": LMBDA},
        loaders={
            "train": {"path": str(options.photos), "crop": 64, "batch_size": 6, "workers": 0},
            "infer": {"path": str(options.kodak), "workers": 0},
        },
        optimizer={"net": {"type": "soap", "lr": 3e-3}, "aux": {"type": "adam", "lr": 1e-2}},
        scheduler={"net": {"type": "warmup_decay", "warmup": 50}},
        callbacks=dict.fromkeys(["provenance", "pictures", "rd_plot"])
        | ({} if precision == "fp32" else {"half": InHalfPrecision()}),
        loggers={"tensorboard": None},
        engine={"device": "cpu", "precision": precision},
        steps=options.steps,
        seed=seed,
        logdir=options.out / f"{precision}-{seed}",
    )
    result = runner.results["infer"]
    (bpp,), (psnr,) = result["results"]["bpp"], result["results"]["psnr-rgb"]
    # The loss of the mean point, so that it can be recomputed from the table.
    return bpp + LMBDA * 255**2 * 10 ** (-psnr / 10), bpp, psnr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--kodak", type=Path, required=True, help="the 24 PNGs")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/precision"))
    options = parser.parse_args()
    fast.PACKING_DEVICES = ("cpu",)  # the first and last layer, as a GPU computes them
    scores: dict[str, list[tuple[float, float, float]]] = {"fp32": [], "bf16": [], "fp16": []}
    for seed in range(options.seeds):
        for precision, found in scores.items():
            found.append(train(options, precision, seed))
    print(
        "\n| Precision | bpp | PSNR | Loss | Against float32, for each seed |\n" + "|---" * 5 + "|"
    )
    for precision, found in scores.items():
        loss, bpp, psnr = map(statistics.mean, zip(*found, strict=True))
        gaps = [ours[0] / full[0] - 1 for ours, full in zip(found, scores["fp32"], strict=True)]
        each = ", ".join(f"{gap:+.1%}" for gap in gaps)
        print(f"| {precision} | {bpp:.3f} | {psnr:.2f} | {loss:.3f} | {each} |")


if __name__ == "__main__":
    main()
