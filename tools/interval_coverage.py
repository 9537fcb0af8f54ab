"""Measures by simulation how often the 95% interval of a BD-rate holds the true figure.

Each trial draws images and seeds afresh for a baseline and a variant, at three rates. The true
figure is the BD-rate of the two curves over all images, without the noise of seeds.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from compressai_runner.curves.compare.interpolation import by_quality, mean_gap, percent
from compressai_runner.curves.compare.uncertainty import Side, interval
from compressai_runner.curves.of_runs.seeds import over_seeds
from compressai_runner.curves.result.image_sets import ImageSet
from compressai_runner.curves.result.result import RatePoint, Result

RATES = np.array([0.2, 0.45, 0.9])
GAIN = -0.01


@dataclass(frozen=True)
class Case:
    """Pairs are for the baseline and the variant. Spreads are standard deviations of log rate."""

    title: str
    seeds: tuple[int, int] = (2, 2)
    images: int = 24
    of_seeds: tuple[float, float] = (0.01, 0.01)
    of_images: float = 0.02


CASES = [
    Case("2 seeds each"),
    Case("3 seeds each", (3, 3)),
    Case("5 seeds each", (5, 5)),
    Case("2 seeds, one variant 3 times as noisy", of_seeds=(0.005, 0.015)),
    Case("2 seeds, one variant 10 times as noisy", of_seeds=(0.002, 0.02)),
    Case("2 seeds, the images matter most", of_seeds=(0.001, 0.001), of_images=0.05),
    Case("2 seeds, the seeds matter most", of_images=0.001),
    Case("3 seeds, 4 images", (3, 3), 4, of_images=0.05),
    Case("1 seed against 3", (1, 3)),
    Case("1 seed each, so over images alone", (1, 1)),
]


def draw_images(case: Case, count: int, random: np.random.Generator) -> list[np.ndarray]:
    """Return each side's rates and PSNRs, as (2, images, points). Hard images cost more bits."""
    hardness, own = random.normal(size=(2, count, 1))
    rates = RATES * np.exp(0.45 * hardness)
    psnr = 35 - 2.5 * hardness + (4.5 + 0.4 * own) * np.log(RATES)
    gains = GAIN + case.of_images * random.normal(size=(count, 1))
    return [np.array([rates, psnr]), np.array([rates * np.exp(gains), psnr])]


def trained(name: str, figures: np.ndarray, seeds: int, spread: float, random) -> Result:
    """Return the mean over seeds. A seed moves all its points, and each run moves on its own."""
    curves = []
    for seed in range(seeds):
        worse = spread * (0.8 * random.normal() + 0.6 * random.normal(size=len(RATES)))
        along = 2 * spread * random.normal(size=len(RATES))  # another balance, at no loss
        noise = 0.3 * spread * random.normal(size=figures[0].shape)
        rates, psnr = figures[0] * np.exp(worse + along + noise), figures[1] + 4.5 * along
        points = []
        for n, pairs in enumerate(zip(rates.T, psnr.T, strict=True)):
            rows = [
                {"name": str(image), "bpp": rate, "psnr-rgb": quality}
                for image, (rate, quality) in enumerate(np.transpose(pairs).tolist())
            ]
            means = {"bpp": float(pairs[0].mean()), "psnr-rgb": float(pairs[1].mean())}
            points.append(RatePoint(means, rows, {"config": {"seed": seed, "task": {"lmbda": n}}}))
        curves.append(Result(name, name, tuple(points), ImageSet()))
    return over_seeds(curves)[0]


def coverage(case: Case, trials: int) -> tuple[float, float]:
    """Return the share of trials whose interval holds the true figure, and its median width."""
    random = np.random.default_rng(0)
    whole = [by_quality(side.mean(1).T) for side in draw_images(case, 500_000, random)]
    truth, found = percent(mean_gap(*whole, "pchip")[0]), []
    for _ in range(trials):
        sides = zip(
            "ab", draw_images(case, case.images, random), case.seeds, case.of_seeds, strict=True
        )
        curves = [trained(*side, random) for side in sides]
        compared = [Side(curve, "bpp", curve.pairs("psnr-rgb")) for curve in curves]
        found.append(interval(compared, "psnr-rgb", "pchip")[0])
    lows, highs = np.transpose(found)
    return float(np.mean((lows <= truth) & (truth <= highs))), float(np.median(highs - lows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| Case | Holds the true figure | Median width, points |\n|---|---|---|")
    for case in CASES:
        share, width = coverage(case, trials)
        print(f"| {case.title} | {share:.1%} | {width:.1f} |", flush=True)


if __name__ == "__main__":
    main()
