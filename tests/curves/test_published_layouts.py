"""The layouts in which other projects publish their curves, with figures of our own."""

import json
from pathlib import Path

import pytest
from curve_files import RATES, foreign, save

from compressai_runner import InputError, bd_rate, report
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.read.headings import Columns

LUMA = [30.0, 33.0, 36.0, 39.0]
CLIPS = ["Beauty", "Bosphorus", "HoneyBee", "Jockey", "ReadySteadyGo", "ShakeNDry", "YachtRide"]


def table(header, *columns, name="a.csv"):
    lines = [", ".join(map(str, row)) for row in zip(RATES, *columns, strict=True)]
    Path(name).write_text("\n".join([header, *lines]))
    return name


def values(curve, metric):
    return [quality for _, quality in curve.pairs(metric)]


@pytest.mark.parametrize(
    ("heading", "metric"),
    [
        ("Y-PSNR", "psnr-y"),
        ("luma PSNR [dB]", "psnr-y"),
        ("PSNR (Y')", "psnr-y"),
        ("PSNR_YUV420", "psnr-yuv"),
        ("PSNR Y'CbCr 6:1:1", "psnr-yuv-611"),
        ("PSNR-HVS", "psnr-hvs"),
        ("weighted PSNR", "weighted-psnr"),
        ("PSNR (R)", "psnr-r"),
        ("avg. PSNR/sRGB/R'G'B' ↑", "psnr-rgb"),
    ],
)
def test_a_psnr_is_of_rgb_only_if_we_know_each_word_of_its_heading(heading, metric):
    assert read_curves([table(f"bpp,{heading}", LUMA)])[0].metrics == [metric]


@pytest.mark.parametrize("header", ["bpp_lab,psnr_lab", "bpp,PSNR\n,HVS", ",HVS\nbpp,PSNR"])
def test_an_unknown_word_counts_on_either_row_and_on_the_rate_too(header):
    with pytest.raises(InputError, match=r"has no PSNR|plainly the whole rate"):
        bd_rate(foreign("b.json"), table(header, LUMA))


def test_a_plain_psnr_beside_the_planes_is_not_taken_for_that_of_rgb():
    planes = LUMA, [40] * 4, [44] * 4
    weighted = [33, 35.25, 37.5, 39.75]  # (6Y + U + V) / 8, as in DCVC
    (curve,) = read_curves([table("bpp,psnr,psnr_y,psnr_u,psnr_v", weighted, *planes)])
    assert values(curve, "psnr-yuv-611") == weighted
    with pytest.raises(InputError, match=r"has no PSNR\. It has: psnr-y"):
        bd_rate(foreign("b.json"), "a.csv")
    table("bpp,psnr,psnr_y,psnr_u,psnr_v", [28, 31, 34, 38], *planes)
    with pytest.raises(InputError, match="--columns psnr=psnr-SPACE"):
        read_curves(["a.csv"])
    assert bd_rate("b.json", "a.csv", columns="psnr=psnr-rgb").rate == 0


@pytest.mark.parametrize(
    ("words", "metric", "figures"),
    [
        ("PSNR/sRGB/Y'", "psnr-y", LUMA),
        ("PSNR/sRGB/R'G'B'", "psnr-rgb", LUMA),
        ("MS-SSIM/sRGB/Y'", "ms-ssim-db-y", [0.9, 0.99, 0.999, 0.9999]),
    ],
)
def test_the_comments_of_tensorflow_compression_say_what_is_measured(words, metric, figures):
    comments = f"""# Data for "Mine (opt. MS-SSIM)" on kodak.
# The first column contains bits per pixel (bpp) values.
# The second column contains {words} values.
#
# Notes:
#  1. Means at a constant
#     lambda value.
#  2. For MS-SSIM in dB, use ms_ssim_db = -10 * log10(1 - ms_ssim).
"""
    (curve,) = read_curves([table(comments, figures, name="a.txt")])
    assert (curve.metrics, curve.images.standard) == ([metric], "kodak")
    assert values(curve, metric) == pytest.approx(LUMA if "PSNR" in words else [10, 20, 30, 40])


@pytest.mark.parametrize(
    "header", ["Y-PSNR on Kodak\nbpp,psnr", "# bpp, PSNR\n# measured on the luma channel"]
)
def test_a_plain_psnr_under_a_title_about_luma_needs_the_users_word(header):
    with pytest.raises(InputError, match="speaks of luma"):
        read_curves([table(header, LUMA)])
    assert read_curves(["a.csv"], Columns("psnr=psnr-y"))[0].metrics == ["psnr-y"]


def per_image(image="instance_id", setting="rd_lambda"):
    """As shallow-ntc writes it. The means over the three images are RATES and LUMA."""
    return [
        {setting: rate / 10, image: n, "bpp": rate * (n + 1) / 2, "psnr": psnr + 2 - 2 * n}
        | {"msssim": (0.8, 0.91, 0.99)[n], "rd_loss": rate + n}
        for rate, psnr in (sorted(zip(RATES, LUMA, strict=True))[k] for k in (1, 3, 0, 2))
        for n in range(3)
    ]


def test_points_for_each_image_give_the_means_over_the_images():
    lines = [",".join(map(str, row)) for row in (per_image()[0], *map(dict.values, per_image()))]
    Path("a.csv").write_text("\n".join(lines))
    for file in (save("a.json", per_image()), "a.csv"):
        (curve,) = read_curves([file])
        assert curve.pairs("psnr-rgb") == [*map(pytest.approx, zip(RATES, LUMA, strict=True))]
        assert values(curve, "ms-ssim-db-rgb") == pytest.approx([10] * 4)  # of the mean, 0.9


def test_means_are_of_the_same_images_and_some_of_kodak_are_not_kodak():
    with pytest.raises(InputError, match=r"0 rows for 2 at the setting 0\.05"):
        read_curves([save("a.json", per_image()[:-1])])
    with pytest.raises(InputError, match=r"other images \(3 of Kodak\)"):
        bd_rate("vtm", save("kodak.json", per_image()))


def test_no_choice_of_columns_makes_one_curve_of_the_images_own_points():
    save("a.json", per_image("nr", "weight"))
    wrong = ("nr=-", "weight=-", "nr=-,weight=-", "nr=-,weight=setting")
    for columns in (None, *wrong, "nr=image", "nr=setting,weight=-"):
        with pytest.raises(InputError, match=r"a\.json"):
            read_curves(["a.json"], Columns(columns))
    (curve,) = read_curves(["a.json"], Columns("nr=image,weight=setting"))
    assert values(curve, "psnr-rgb") == pytest.approx(LUMA)


def dcvc_point(rate, psnr, has_planes, **more):
    """As DCVC's generate_log_json writes it, with other figures for the intra frames."""
    own = {"bpp": rate, "psnr": psnr, "msssim": 0}
    if has_planes:
        own |= {"psnr_y": psnr - 1, "psnr_u": psnr + 2, "psnr_v": psnr + 4, "msssim": 0.9}
    point = {"frame_pixel_num": 2073600, "i_frame_num": 96, "p_frame_num": 0, "test_time": 1.5}
    for frames, factor in (("i", 1.1), ("p", 0), ("all", 1)):
        point |= {f"ave_{frames}_frame_{key}": factor * value for key, value in own.items()}
    return point | {"frame_bpp": [rate, 0.1], "frame_psnr": [psnr, 20.0]} | more


@pytest.mark.parametrize("ending", ["", "_1920x1080_120fps_420_8bit_YUV.yuv"])
@pytest.mark.parametrize("has_planes", [False, True])
def test_dcvcs_results_give_the_all_frame_means_over_each_sets_clips(ending, has_planes):
    def clip(n, **more):
        return {
            f"{k:03}": dcvc_point(rate * (n + 1) / 4, psnr + 3 - n, has_planes, qp=k, **more)
            for k, (rate, psnr) in enumerate(zip(RATES, LUMA, strict=True))
        }

    sets = {
        "UVG": {name + ending: clip(n, seq_name=name) for n, name in enumerate(CLIPS)},
        "HEVC_B": {"Cactus" + ending: clip(2), "Kimono" + ending: clip(4)},
    }
    curves = read_curves([save("theirs.json", sets)])
    assert [(c.name, c.images.title) for c in curves] == [("theirs", "UVG"), ("theirs", "HEVC_B")]
    assert read_curves(["theirs.json@uvg", "theirs.json@HEVC_B"]) == curves
    metric = "psnr-yuv-611" if has_planes else "psnr-rgb"
    for curve in curves:
        assert curve.pairs(metric) == [*map(pytest.approx, zip(RATES, LUMA, strict=True))]
        assert [name for name in curve.metrics if "rgb" in name] == ([] if has_planes else [metric])


def test_sets_are_not_averaged_as_if_they_were_clips():
    points = {str(n): dcvc_point(rate, 30 + n, False) for n, rate in enumerate(RATES)}
    file = save("a.json", {"Mine": {"UVG": points, "HEVC_B": points}})
    assert [curve.name for curve in read_curves([file])] == ["Mine UVG", "Mine HEVC_B"]


def test_a_list_of_points_loses_none_that_lacks_its_rate():
    Path("a.json").write_text(json.dumps([{"bpp": 1, "psnr": 30}, {"psnr": 33}]))
    with pytest.raises(InputError, match="point 2: every `bpp` must be"):
        read_curves(["a.json"])


@pytest.mark.slow
def test_the_tables_that_a_report_writes_are_read_back_as_its_curves():
    (x264,) = read_curves(["x264@uvg"])
    report(["x264@uvg"], None, "out", crops=False)
    for file in (*Path("out/figures").glob("*curve-x264.csv"), "out/tables/uvg-points.csv"):
        curve = next(curve for curve in read_curves([file]) if "x264" in curve.name)
        for metric in x264.metrics:
            assert curve.pairs(metric) == x264.pairs(metric)
