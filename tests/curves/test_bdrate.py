import itertools
import json
import re
import sys
from pathlib import Path

import bjontegaard
import numpy as np
import pytest
from curve_files import RATES, foreign, ours, save
from helpers import run
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from compressai_runner.cli import main
from compressai_runner.curves.bdrate import METHODS, bd_rate
from compressai_runner.support.errors import InputError


def rising(start, steps):
    return st.lists(steps, min_size=7, max_size=7).map(
        lambda found: list(itertools.accumulate(found, initial=start))
    )


def curves(psnr):
    axes = rising(0.05, st.floats(0.05, 0.4)), rising(psnr, st.floats(0.8, 3))
    return st.builds(lambda x, y, n: (x[:n], y[:n]), *axes, st.integers(4, 8))


def test_elic_needs_7_024_percent_fewer_bits_than_vtm_on_kodak(capsys):
    assert main(["bdrate", "vtm", "elic"]) == 0
    *above, last = capsys.readouterr().out.splitlines()
    assert float(re.search(r"(-\d+\.\d{4})%$", last)[1]) == pytest.approx(-7.024, abs=5e-4)
    for fact in ("Kodak", "pchip", "29.11 to 37.62 dB", "VTM, 8 points", "ELIC, 6 points"):
        assert fact in "\n".join(above)


@pytest.mark.parametrize("method", METHODS)
@given(a=curves(27), b=curves(28))
def test_each_method_agrees_with_the_bjontegaard_package(method, a, b):
    found = bd_rate(foreign("a.json", *a), foreign("b.json", *b), method=method)
    options = {"method": method, "require_matching_points": False, "min_overlap": 0}
    assert found.rate == pytest.approx(bjontegaard.bd_rate(*a, *b, **options), rel=1e-6, abs=1e-6)
    assert found.quality == pytest.approx(bjontegaard.bd_psnr(*a, *b, **options), abs=1e-6)
    assert found.interval == (28, min(a[1][-1], b[1][-1]))


def test_ms_ssim_is_compared_in_decibels_however_it_is_stored():
    decibels = [[10, 13, 17, 20], [11, 14.5, 17.5, 21]]
    raw = [1 - 10 ** (-value / 10) for value in decibels[0]]
    a = save("a.json", {"results": {"bpp": RATES, "ms-ssim-rgb": raw}})
    expected = bjontegaard.bd_rate(RATES, decibels[0], RATES, decibels[1], "pchip")
    for key, metric in [("ms-ssim-db-rgb", "ms-ssim-rgb"), ("MS_SSIM", "MS-SSIM")]:
        b = save("b.json", {"results": {"bpp": RATES, key: decibels[1]}})
        assert bd_rate(a, b, metric).rate == pytest.approx(expected)


def test_a_measure_that_falls_with_the_rate_and_a_videos_bitrate_are_compared_too():
    for name, factor in (("a", 1000), ("b", 800)):
        lists = {"bitrate": [factor * rate for rate in RATES], "lpips": [0.4, 0.3, 0.2, 0.1]}
        save(f"{name}.json", {"results": lists | {"psnr-y": [30, 32, 35, 39]}})
    for metric in ("lpips", "psnr-y"):
        assert bd_rate("a.json", "b.json", metric).rate == pytest.approx(-20)


@pytest.mark.parametrize(
    ("bpp", "psnr", "options", "cause"),
    [
        ([0.3], [30], [], "too few points: 1"),
        ([0.2, 0.3, 0.5], [30, 32, 34], ["--method", "cubic"], "cubic needs 4"),
        (RATES, [38, 40, 42, 44], [], "do not overlap"),
        (RATES, [28, 32, 31, 38], [], "not monotonic: psnr-rgb is 32 at a rate of 0.25"),
        (RATES, [28, 31, 31, 38], [], "not monotonic"),
        ([0.1, 0.2, 0.2, 0.4], [28, 31, 32, 38], [], "not monotonic"),
        (RATES, [38, 34, 31, 28], [], "not monotonic"),
        (RATES, [28, 31, 34, 38], ["--metric", "ms-ssim"], "It has: psnr-rgb"),
        (RATES, [28, 31, 34, 38], ["--method", "akma"], "Did you mean 'akima'"),
    ],
)
def test_curves_without_a_bd_rate_get_a_message_and_no_number(bpp, psnr, options, cause, capsys):
    assert main(["bdrate", foreign("a.json"), foreign("b.json", bpp, psnr), *options]) == 2
    said = capsys.readouterr()
    assert cause in said.err and not said.out


def test_a_saving_in_rate_beside_a_loss_in_quality_is_pointed_out():
    flat = bd_rate(foreign("a.json"), foreign("b.json", psnr=[30, 31.5, 31.9, 32]))
    assert flat.rate < 0 and flat.quality < 0 and any("cross" in note for note in flat.notes)
    better = bd_rate("a.json", foreign("c.json", psnr=[29, 32, 35, 39]))
    assert not any("cross" in note for note in better.notes)


def test_a_measure_that_some_images_lack_is_pointed_out():
    content = json.loads(Path(ours("b.json")).read_text())
    assert not any("mean of only" in note for note in bd_rate(ours("a.json"), "b.json").notes)
    for row in content["images"]:
        row["psnr-rgb"] = None if row["name"] == "0.png" else row["psnr-rgb"]
    notes = bd_rate("a.json", save("b.json", content)).notes
    assert "PSNR is the mean of only 2 of the 3 images, but the rate is of all." in notes


def test_the_per_image_mean_has_the_interval_of_scipys_bootstrap():
    factors = np.random.default_rng(1).normal(0.995, 0.02, 24)
    found = bd_rate(ours("a.json", [1] * 24), ours("b.json", factors.tolist()))
    each = 100 * (factors - 1)
    assert found.per_image == pytest.approx({f"{n}.png": rate for n, rate in enumerate(each)})
    assert found.per_image_mean == pytest.approx(each.mean())
    expected = stats.bootstrap([each], np.mean, method="percentile", random_state=5)
    assert found.confidence == pytest.approx(tuple(expected.confidence_interval), abs=0.04)
    assert found.confidence == bd_rate("a.json", "b.json").confidence


def test_images_are_paired_by_their_pixels_and_those_without_a_figure_are_counted():
    ours("b.json", [0.5, 0.8, 0.9], names=["z", "y", "x"])
    content = json.loads(Path("b.json").read_text())
    content["images"][0]["psnr-rgb"] = 60
    content["images"].reverse()
    found = bd_rate(ours("a.json"), save("b.json", content))
    assert found.per_image == pytest.approx({"y": -20, "x": -10})
    assert "1 of 3 images have no BD-rate" in found.notes[-1]


@pytest.mark.parametrize(
    ("description", "rate", "said"),
    [
        ("VTM", "+0.0000%", "mine, 4 points; rate: whole files"),
        ("Inference (ans)", "-10.0000%", "mine counts `bpp-payload`"),
        ("Inference (entropy estimation)", "-10.0000% (estimate)", "theirs (estimate), 4 points"),
    ],
)
def test_our_header_is_left_out_only_against_a_curve_without_one(description, rate, said, capsys):
    means = json.loads(Path(ours("mine.json")).read_text())["results"]
    foreign("theirs.json", means["bpp"], means["psnr-rgb"], description=description)
    assert main(["bdrate", "theirs.json", "mine.json"]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[-1].endswith(rate) and said in out


def test_several_possible_comparisons_are_not_chosen_between():
    with pytest.raises(InputError, match="4 comparisons"):
        bd_rate("vtm", "vtm")


def test_bdrate_and_runs_do_not_import_torch():
    script = (
        "import sys; from compressai_runner.cli import main\n"
        "assert main(['bdrate', 'vtm', 'elic']) == main(['runs', '.']) == 0\n"
        "assert not {'torch', 'matplotlib', 'plotly'} & sys.modules.keys()"
    )
    done = run([sys.executable, "-c", script])
    assert done.returncode == 0, done.stderr
