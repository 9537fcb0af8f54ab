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
from hypothesis import given, reject
from hypothesis import strategies as st
from scipy import stats

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.curves.compare.interpolation import METHODS
from compressai_runner.curves.named import read_curves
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
    for fact in ("Kodak", "pchip", "29.11 to 37.62 dB", "VTM (published), 8 points", "6 points"):
        assert fact in "\n".join(above)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@given(a=curves(27), b=curves(28))
def test_each_method_agrees_with_the_bjontegaard_package(method, a, b):
    try:
        found = bd_rate(foreign("a.json", *a), foreign("b.json", *b), method=method)
    except InputError as refusal:
        assert method != "pchip" and "turns back" in str(refusal)
        reject()
    options = {"method": method, "require_matching_points": False, "min_overlap": 0}
    assert found.rate == pytest.approx(bjontegaard.bd_rate(*a, *b, **options), rel=1e-6, abs=1e-6)
    if method == "pchip" or found.quality is not None:  # the fit for that may turn back too
        assert found.quality == pytest.approx(bjontegaard.bd_psnr(*a, *b, **options), abs=1e-6)
    assert found.interval == (28, min(a[1][-1], b[1][-1]))


def test_ms_ssim_is_compared_in_decibels_however_it_is_stored():
    decibels = [[10, 13, 17, 20], [11, 14.5, 17.5, 21]]
    raw = [1 - 10 ** (-value / 10) for value in decibels[0]]
    a = save("a.json", {"results": {"bpp": RATES, "ms-ssim-rgb": raw}})
    expected = bjontegaard.bd_rate(RATES, decibels[0], RATES, decibels[1], "pchip")
    for key, metric in [("ms-ssim-db-rgb", "ms-ssim-rgb"), ("MS_SSIM", "MS-SSIM")]:
        b = save("b.json", {"results": {"bpp": RATES, key: decibels[1]}})
        assert bd_rate(a, b, metric=metric).rate == pytest.approx(expected)


def test_a_measure_that_falls_with_the_rate_and_a_videos_bitrate_are_compared_too():
    for name, factor in (("a", 1000), ("b", 800)):
        lists = {"bitrate": [factor * rate for rate in RATES], "lpips": [0.4, 0.3, 0.2, 0.1]}
        save(f"{name}.json", {"results": lists | {"psnr-y": [30, 32, 35, 39]}})
    for metric in ("lpips", "psnr-y"):
        assert bd_rate("a.json", "b.json", metric=metric).rate == pytest.approx(-20)


@pytest.mark.parametrize(
    ("bpp", "psnr", "options", "cause"),
    [
        ([0.3], [40], [], "a runs from 28 to 38 dB, and b is at 40 dB"),
        ([0.2, 0.3, 0.5], [30, 32, 34], ["--method", "cubic"], "cubic needs 4"),
        (RATES, [38, 40, 42, 44], [], "do not overlap"),
        (RATES, [28, 32, 31, 38], [], "not monotonic: PSNR is 32 at a rate of 0.25"),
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


def test_a_cubic_fit_that_turns_back_is_refused_with_the_figure_of_pchip(capsys):
    rates, a, b = [0.1, 0.2, 0.4, 0.8], [90, 99, 99.9, 99.97], [91, 99.2, 99.95, 99.96]
    files = save("a.json", {"bpp": rates, "vmaf": a}), save("b.json", {"bpp": rates, "vmaf": b})
    assert main(["bdrate", *files, "--metric", "vmaf", "--method", "cubic"]) == 2
    expected = bjontegaard.bd_rate(rates, a, rates, b, "pchip", min_overlap=0)
    assert f"--method pchip, which gives {expected:.4f}%" in capsys.readouterr().err


def test_a_single_point_gets_its_gap_in_rate_which_is_never_called_a_bd_rate(capsys):
    line = foreign("line.json", [0.1, 0.2, 0.4, 0.8], [28, 31, 34, 37])  # 3 dB for twice the bits
    point = foreign("point.json", [0.8 * 0.2 * 2**0.5], [32.5])
    for files, gap in (((line, point), "-20.0000%"), ((point, line), "+25.0000%")):
        assert main(["bdrate", *files]) == 0
        said = capsys.readouterr().out
        assert said.splitlines()[-1] == f"Rate gap    {gap}" and "BD-" not in said
    with pytest.raises(InputError, match=r"too few points: 1.* rate gap of -20.00% at 32.5 dB"):
        bd_rate(line, point)


def test_a_curve_that_turns_back_is_compared_on_its_rising_part_only_on_request(capsys):
    rates, psnr = [0.1, 0.2, 0.4, 0.6, 0.9], [29, 32, 35, 34.5, 35]
    files = foreign("a.json"), foreign("b.json", rates, psnr)
    assert main(["bdrate", *files]) == 2 and "--rising-part" in capsys.readouterr().err
    found = bd_rate(*files, rising_part=True)
    options = {"require_matching_points": False, "min_overlap": 0}
    expected = bjontegaard.bd_rate(RATES, [28, 31, 34, 38], rates[:3], psnr[:3], "pchip", **options)
    assert found.rate == pytest.approx(expected)
    assert any(note.endswith("left out: 0.6, 0.9.") for note in found.notes)


def test_rates_in_different_units_are_refused_until_the_user_names_them():
    psnr = [30, 32, 35, 39]
    save("a.json", {"bitrate": [1000 * rate for rate in RATES], "psnr": psnr})
    save("b.json", {"bitrate": [0.9 * rate for rate in RATES], "psnr": psnr})
    for files in (("a.json", "b.json"), ("b.json", "a.json")):
        with pytest.raises(InputError, match="1,111 times apart, so their units differ"):
            bd_rate(*files)
    assert bd_rate("a.json", "b.json", columns="b.json:bitrate=mbps").rate == pytest.approx(-10)
    with pytest.raises(InputError, match=r"looks like bpp.*--columns b.json:bitrate=bpp"):
        bd_rate(foreign("c.json", psnr=psnr), "b.json")
    assert bd_rate("c.json", "b.json", columns="bitrate=bpp").rate == pytest.approx(-10)
    with pytest.raises(InputError, match="size and frame rate"):
        bd_rate("c.json", "a.json")


def test_bpp_and_kbits_are_converted_on_a_set_whose_size_and_frame_rate_are_known():
    (x264,) = read_curves(["x264@uvg"])
    kbits, psnr = zip(*x264.pairs("psnr-rgb"), strict=True)
    bpp = [0.7 * rate * 1000 / (1920 * 1080 * 120) for rate in kbits]
    assert bd_rate("x264", foreign("uvg/mine.json", bpp, psnr)).rate == pytest.approx(-30)
    at_30_fps = {"bpp": bpp, "bitrate": [0.7 * rate / 4 for rate in kbits], "psnr": psnr}
    assert bd_rate("x264", save("uvg/slow.json", at_30_fps)).rate == pytest.approx(-30)


def test_both_yuv_psnrs_follow_from_the_planes_whichever_one_a_file_states():
    planes = {"psnr-y": [30, 33], "psnr-u": [40, 41], "psnr-v": [44, 45]}
    for stated in ({}, {"psnr-yuv": [34, 36.333]}, {"YUV-PSNR": [33, 35.5]}):
        (curve,) = read_curves([save("a.json", {"bpp": [1, 2], **planes, **stated})])
        assert [curve.points[0].means[key] for key in ("psnr-yuv", "psnr-yuv-611")] == [34, 33]
    bare = save("b.json", {"bpp": [1, 2], "psnr-yuv": [33, 35.5]})
    assert any("weights the planes" in n for n in bd_rate("a.json", bare, metric="psnr-yuv").notes)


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


def test_the_per_image_mean_has_the_interval_of_scipys_t_test():
    factors = np.random.default_rng(1).normal(0.995, 0.02, 24)
    found = bd_rate(ours("a.json", [1] * 24), ours("b.json", factors.tolist()))
    each = 100 * (factors - 1)
    assert found.per_image == pytest.approx({f"{n}.png": rate for n, rate in enumerate(each)})
    assert found.per_image_mean == pytest.approx(each.mean())
    expected = stats.ttest_1samp(each, 0).confidence_interval()
    assert found.confidence == pytest.approx(tuple(expected))


def test_images_are_paired_by_their_pixels_and_those_without_a_figure_are_counted():
    ours("b.json", [0.5, 0.8, 0.9], names=["z", "y", "x"])
    content = json.loads(Path("b.json").read_text())
    content["images"][0]["psnr-rgb"] = 60
    content["images"].reverse()
    found = bd_rate(ours("a.json"), save("b.json", content))
    assert found.per_image == pytest.approx({"y": -20, "x": -10})
    assert "1 of 3 images have no BD-rate" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("description", "rate", "said"),
    [
        ("VTM", "+0.0000%", "mine, 4 points; rate: whole files"),
        ("Inference (ans)", "-10.0000%", "that of mine is left out"),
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


@pytest.mark.slow
def test_bdrate_and_runs_do_not_import_torch():
    script = (
        "import sys; from compressai_runner.cli import main\n"
        "assert main(['bdrate', 'vtm', 'elic']) == main(['runs', '.']) == 0\n"
        "assert not {'torch', 'matplotlib', 'plotly'} & sys.modules.keys()"
    )
    done = run([sys.executable, "-c", script])
    assert done.returncode == 0, done.stderr
