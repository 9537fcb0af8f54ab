"""Scores clips as people have them: compressed, monochrome, and in DCVC's lists."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from clips import coded, moving, write
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from compressai_runner import InputError, bd_rate, evaluate
from compressai_runner.data.loaders import build_loader

PSNR = {"metrics": ["psnr-rgb"], "workers": 1}


def test_each_file_is_scored_by_its_own_matrix_unless_one_is_given(capsys):
    for name, matrix in (("a.mkv", 6), ("b.mkv", 1)):  # the very same samples
        coded(f"data/{name}", moving(2), colorspace=matrix)
    raw = write("a.y4m", moving(2), "W80 H64 F25:1")
    result = evaluate("x264:24,36", "data", "own.json", **PSNR)
    assert result["protocol"]["video"]["matrix"] == "auto" and not capsys.readouterr().err
    for row, matrix in zip(result["images"], ("bt601", "bt709"), strict=False):
        given = evaluate("x264:36", raw, matrix=matrix, colour_range="limited", **PSNR)
        assert [row["psnr-rgb"]] == given["results"]["psnr-rgb"] and row["matrix"] == matrix
    assert bd_rate("x264:24,36", "own.json").rate == pytest.approx(0, abs=1e-9)
    evaluate("x264:24,36", "data", "given.json", matrix="709", **PSNR)
    assert "matrix is bt709, against the header of a.mkv" in capsys.readouterr().err
    with pytest.raises(InputError, match="--matrix"):
        bd_rate("own.json", "given.json")


@pytest.mark.parametrize(("codec", "depth"), [("x264", 8), ("x265", 10), ("x265", 12)])
def test_a_monochrome_clip_has_only_the_scores_of_its_luma(codec, depth):
    frames, tag = moving(2, depth=depth), "Cmono" + str(depth) * (depth > 8)
    clip = write("a.y4m", [frame[:1] for frame in frames], f"W80 H64 F25:1 {tag}")
    result = evaluate(f"{codec}:30", clip, keep="kept", metrics=["vmaf"], workers=1)
    (row,) = result["images"]
    with av.open(next(Path("kept").rglob("*.y4m"))) as kept:
        pairs = zip(frames, kept.decode(), strict=True)
        lumas = [(ours[0], theirs.to_ndarray()) for ours, theirs in pairs]
    expected = np.mean([peak_signal_noise_ratio(*p, data_range=2**depth - 1) for p in lumas])
    assert 28 < row["psnr-y"] == pytest.approx(expected) == row["psnr-rgb"]
    assert row["psnr-u"] is row["psnr-yuv"] is None and 50 < row["vmaf"] < 100


def test_a_depth_that_the_encoder_lacks_is_refused_before_the_work():
    with pytest.raises(InputError, match=r"a\.y4m.*x264 takes no clip of .* 12 bit"):
        evaluate("x264:30", write("a.y4m", moving(1, depth=12), "W80 H64 C420p12"))


def test_frames_beside_their_video_are_still_the_clip_and_a_thumbnail_is_not():
    coded("data/a.mkv", moving(3))
    for count, chroma in ((1, "420"), (2, "rgb")):
        Image.new("RGB", (80, 64), count).save(f"data/{count}.png")
        assert evaluate("x264:30", "data", **PSNR)["images"][0]["chroma"] == chroma


def listing(period=-1, **changes):
    """A list as DCVC's test_video.py reads it, with a class of .yuv and one of PNGs."""
    write("sets/B/one.yuv", moving(4)), write("sets/B/two_96x64_50.yuv", moving(3, width=96))
    Path("sets/E/three").mkdir(parents=True, exist_ok=True)
    for n, (y, *_) in enumerate(moving(3), 1):
        Image.fromarray(y).save(f"sets/E/three/im{n:05}.png")
    entry = {"width": 80, "height": 64, "frames": 3, "intra_period": period}
    sequences = {"one.yuv": entry | changes, "two_96x64_50": entry | {"width": 96}}
    classes = {
        "B": {"test": 1, "base_path": "B", "src_type": "yuv420", "sequences": sequences},
        "E": {"test": 0, "base_path": "E", "src_type": "png", "sequences": {"three": entry}},
        "absent": {"test": 0, "base_path": "X", "src_type": "png", "sequences": {"x": entry}},
    }
    Path("list.json").write_text(json.dumps({"root_path": "sets/", "test_classes": classes}))
    return "list.json"


def test_a_list_gives_each_sequences_size_frames_and_intra_period_also_to_an_anchor(capsys):
    rows = evaluate("x264:24,36", listing(2), "ours.json", **PSNR)["images"][:2]
    assert [(row["name"], row["width"]) for row in rows] == [
        ("one.yuv", 80), ("two_96x64_50.yuv", 96),
    ]  # fmt: skip
    assert [frame["intra"] for frame in rows[0]["frames"]] == [True, False, True]
    named = write("one_80x64.yuv", moving(4))
    (same,) = evaluate("x264:36", named, frames=3, intra_period=2, **PSNR)["images"]
    assert (same["bytes"], same["psnr-y"]) == (rows[0]["bytes"], rows[0]["psnr-y"])
    assert bd_rate("x264:24,36", "ours.json").rate == pytest.approx(0, abs=1e-9)
    capsys.readouterr()
    result = evaluate("x264:36", "list.json@E", intra_period=0, **PSNR)
    assert [(row["name"], row["chroma"]) for row in result["images"]] == [("three", "rgb")]
    assert "intra_period is 0, and the list has 2 for three" in capsys.readouterr().err
    assert [clip.length for clip in build_loader("infer", {"path": "list.json"})] == [3, 3]


def test_the_first_dcvcs_list_has_no_sizes_and_says_gop():
    listing()
    classes = {"E": {"base_path": "sets/E", "sequences": {"three": {"frames": 2, "gop": 1}}}}
    Path("list.json").write_text(json.dumps(classes))
    (row,) = evaluate("x264:36", "list.json", **PSNR)["images"]
    assert [frame["intra"] for frame in row["frames"]] == [True, True]


@pytest.mark.parametrize(
    ("changes", "ending", "message"),
    [
        ({"frames": 5}, "", r"one\.yuv has 4 frames of 80x64, and its list says 5"),
        ({"width": 84}, "", r"one\.yuv: it has .* bytes beyond"),
        ({"frames": "all"}, "", r"no list of sequences: .*one\.yuv\.frames"),
        ({"intra_period": 32}, "", r"intra periods \[0, 32\].*--intra-period"),
        ({}, "@b", "no class 'b'"),
        ({}, "@absent", r'list\.json: there is no sets/X/x\. Correct "root_path"'),
    ],
)
def test_a_list_that_does_not_fit_its_files_is_refused(changes, ending, message):
    with pytest.raises(InputError, match=message):
        evaluate("x264:30", listing(**changes) + ending, **PSNR)
