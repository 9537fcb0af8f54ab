import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from curve_files import RATES, ours, save, stored_run
from interval_coverage import Case, coverage
from scipy import stats

from compressai_runner import bd_rate, report
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.of_runs.seeds import band


def variant(n, factors, rates=RATES, first_seed=0):
    """Runs in which seed s takes `factors[s]` times the bits, on every image."""
    for seed, factor in enumerate(factors, first_seed):
        for rate in rates:
            config = {"seed": seed, "model": {"N": n}, "task": {"lmbda": rate}}
            stored_run(f"runs/{n}/{seed}-{rate}", config, rate, factor)
    return f"runs/{n}"


def test_runs_that_differ_only_in_seed_are_their_mean_with_a_band_from_worst_to_best():
    variant(8, [0.9, 1.1])
    variant(8, [5], RATES[:2], first_seed=2)
    mean, short = sorted(read_curves(["runs"]), key=lambda curve: -len(curve.points))
    assert (len(mean.seeds), short.seeds, short.name) == (2, (), "seed=2")
    assert [rate for rate, _ in mean.pairs("psnr-rgb")] == pytest.approx(RATES)
    for (_, low, high), rate in zip(band(mean, "psnr-rgb", "bpp"), RATES, strict=True):
        assert [low, high] == pytest.approx([37 + 3 * math.log2(rate / f) for f in (1.1, 0.9)])


def test_a_table_with_a_column_of_seeds_gives_one_curve_for_each_codec():
    lines = [f"{c},{s},{r * (1 + s / 5)},{30 + 9 * r}" for c in "ab" for s in (0, 1) for r in RATES]
    Path("a.csv").write_text("\n".join(["codec,seed,bpp,psnr", *lines]))
    found = [(c.name, len(c.seeds), c.pairs("psnr-rgb")[-1][0]) for c in read_curves(["a.csv"])]
    assert found == [("a", 2, 1.1), ("b", 2, 1.1)]


def test_over_seeds_the_interval_is_welchs():
    a, b = np.array([1, 1.02, 0.99]), np.array([0.95, 0.99])
    found = bd_rate(variant(8, a.tolist()), variant(16, b.tolist()))
    test = stats.ttest_ind(b / b.mean(), a / a.mean(), equal_var=False)
    expected = 100 * (b.mean() / a.mean() * np.exp(test.confidence_interval()) - 1)
    assert found.rate_interval == pytest.approx(tuple(expected), abs=1e-3)
    assert (found.seeds, found.rate_interval_over) == ((3, 2), "seeds")
    assert found.per_image and not found.confidence, "no second interval, which ignores the seeds"


@pytest.mark.slow
def test_a_curve_that_is_chosen_from_runs_keeps_its_name_and_its_seeds():
    variant(8, [0.98, 1]), variant(16, [0.9, 0.92])
    found = bd_rate("runs@model.N=8", "runs@model.N=16")
    assert (found.names, found.seeds) == (("model.N=8", "model.N=16"), (2, 2))
    report("runs", "runs@model.N=8", "out", crops=False)
    with open("out/tables/infer-ablation-psnr-rgb.csv", newline="") as file:
        assert [row["Variant"] for row in csv.DictReader(file)] == ["model.N=8", "model.N=16"]


def test_the_first_curve_is_the_anchor_even_if_its_images_are_unknown():
    Path("theirs.csv").write_text("bpp,psnr\n0.1,27\n1,37")
    report(["theirs.csv", variant(8, [1])], None, "out", crops=False)
    with open("out/tables/infer-bd-rate-psnr-rgb.csv", newline="") as file:
        assert [row["Anchor"] for row in csv.DictReader(file)] == ["theirs (images unknown)"]


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["psnr-rgb", "ms-ssim-rgb"])
def test_over_images_the_interval_is_that_of_a_jackknife(metric):
    random, count = np.random.default_rng(0), 40
    factors = [np.ones(count), random.normal(0.97, 0.05, count)]
    errors = [0.01 * np.exp(random.normal(0, 0.3, count))] * 2
    errors[1] = errors[1] * np.exp(random.normal(0, 0.1, count))

    def without(image):
        kept, files = [n for n in range(count) if n != image], []
        for side in range(2):
            content = json.loads(
                Path(ours(f"{side}.json", factors[side][kept].tolist())).read_text()
            )
            raw = [1 - errors[side][kept] / rate for rate in RATES]
            content["results"]["ms-ssim-rgb"] = [each.mean() for each in raw]
            for row, value in zip(content["images"], np.ravel(raw), strict=True):
                row["ms-ssim-rgb"] = value
            content["images"] *= image is None  # so that the jackknife is quick
            files.append(save(f"{side}.json", content))
        return bd_rate(*files, metric=metric)

    gaps = np.log1p([without(image).rate / 100 for image in range(count)])
    margin = stats.t.ppf(0.975, count - 1) * math.sqrt((count - 1) * gaps.var())
    low, high = np.log1p(np.array(without(None).rate_interval) / 100)
    assert (high - low) / 2 == pytest.approx(margin, rel=0.03)


@pytest.mark.slow
def test_the_interval_holds_the_true_figure_only_if_it_counts_the_seeds():
    with_seeds, without = (
        coverage(Case("", s, 8, of_images=0.005), 80)[0] for s in ((3, 3), (1, 1))
    )
    assert with_seeds >= 0.9 and without < 0.7


def test_the_ablation_table_says_when_its_interval_holds_zero():
    for n, factors in ((8, [0.98, 1]), (16, [0.99, 1.01]), (24, [0.79, 0.81]), (32, [1.005])):
        variant(n, factors)
    report("runs", None, "out", baseline="model.N=16", crops=False)
    with open("out/tables/infer-ablation-psnr-rgb.csv", newline="") as file:
        rows = [(r["Variant"], r["Seeds"], r["Verdict"]) for r in csv.DictReader(file)]
    assert rows == [
        ("model.N=16", "2", "baseline"),
        ("model.N=24", "2", "fewer bits"),
        ("model.N=32, seed=0", "1", "not shown: interval holds 0"),
        ("model.N=8", "2", "not shown: interval holds 0"),
    ]
