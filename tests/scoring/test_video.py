import json
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from clips import frames_held, moving, packets, write
from compressai.utils.video.bench.__main__ import compute_metrics_for_frame
from curve_files import ours

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.codecs.standard.x26x import X26xCodec
from compressai_runner.media.clips import reading as clips
from compressai_runner.scoring.evaluate import evaluate
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.errors import InputError

NAME = "data/a_80x64_50fps_420_8bit.yuv"
PSNR = {"metrics": ["psnr-rgb"], "workers": 1}
UVG = ["Beauty", "Bosphorus", "HoneyBee", "Jockey", "ReadySteadyGo", "ShakeNDry", "YachtRide"]


@pytest.mark.parametrize(
    ("name", "container", "depth"), [("x264", "h264", 8), ("x265", "hevc", 10)]
)
def test_a_row_is_what_compressai_measures_on_the_stream_as_a_file(name, container, depth):
    frames, peak = moving(3, 162, 168, depth=depth), 2**depth - 1
    clip = clips.open_clip(write(f"a_168x162_50fps_420_{depth}bit.yuv", frames), "a")
    result = evaluate(f"{name}:30", clip.path, intra_period=2)
    (row,), codec = result["images"], X26xCodec(name, 30)
    codec.medium = codec.medium.changed(intra_period=2)
    Path("stream").write_bytes(b"".join(packets(codec, clip)))
    assert row["bytes"] == Path("stream").stat().st_size
    assert b"options:" not in Path("stream").read_bytes()
    assert row["bitrate"] == pytest.approx(row["bytes"] * 8 / (3 / 50) / 1000)
    assert row["bpp"] == pytest.approx(row["bytes"] * 8 / (3 * 162 * 168))
    assert [frame["intra"] for frame in row["frames"]] == [True, False, True]
    assert result["protocol"]["video"] == {
        "intra_period": 2, "frames": None, "matrix": "bt709", "colour_range": "full",
    }  # fmt: skip
    with av.open("stream", format=container) as file:
        for measured, original, frame in zip(row["frames"], frames, file.decode(), strict=True):
            decoded = [
                np.frombuffer(plane, clip.form.dtype).reshape(plane.height, -1)[:, : plane.width]
                for plane in frame.planes
            ]
            sides = ([torch.tensor(p.astype("f4")) for p in side] for side in (original, decoded))
            expected = compute_metrics_for_frame(*sides, depth)
            for part in ("y", "u", "v", "rgb"):
                psnr = 10 * np.log10(peak**2 / float(expected[f"mse-{part}"]))
                assert measured[f"psnr-{part}"] == pytest.approx(psnr, abs=1e-3)
            assert measured["ms-ssim-rgb"] == pytest.approx(
                float(expected["ms-ssim-rgb"]), abs=1e-5
            )
    assert result["results"]["psnr-y"] == [
        pytest.approx(np.mean([f["psnr-y"] for f in row["frames"]]))
    ]
    assert row["ms-ssim-rgb"] < row["ms-ssim-y"] < 1


@pytest.mark.parametrize(
    ("name", "container", "tag"), [("x264", "h264", "420p10"), ("x265", "hevc", "444")]
)
def test_the_psnr_of_each_plane_is_that_of_ffmpegs_filter(name, container, tag):
    frames = moving(2, chroma=tag[:3], depth=int(tag[4:] or 8))
    clip = clips.open_clip(write("a.y4m", frames, f"W80 H64 F25:1 C{tag}"), "a")
    Path(f"a.{container}").write_bytes(b"".join(packets(X26xCodec(name, 30), clip)))
    (row,) = evaluate(f"{name}:30", clip.path)["images"]
    with av.open(
        f"movie=a.{container},setpts=N/25/TB[a];movie=a.y4m[b];[a][b]psnr=f=psnr.txt",
        format="lavfi",
    ) as graph:
        assert len(list(graph.decode())) == 2
    for frame, line in zip(row["frames"], Path("psnr.txt").read_text().splitlines(), strict=True):
        expected = dict(word.split(":") for word in line.split())
        for plane in "yuv":  # which it prints to two decimals
            assert frame[f"psnr-{plane}"] == pytest.approx(
                float(expected[f"psnr_{plane}"]), abs=0.006
            )


def test_only_a_few_frames_are_held_at_a_time(monkeypatch):
    clip = clips.open_clip(write(NAME, moving(20)), "a")
    most = frames_held(monkeypatch)
    row, _ = Scorer([X26xCodec("x264", 30)]).score(0, clip)
    assert row["frame_count"] == 20 and max(most) <= 2


@pytest.mark.slow
def test_finished_clips_are_reused_until_a_setting_changes(capsys):
    write(NAME, moving(4))
    command = ["evaluate", "x264:25,35", "--data", "data", "--out", "a.json"]
    for more, reused in (([], False), ([], True), (["--frames", "2", "--force"], False)):
        assert main([*command, *more]) == 0
        assert ("2 of 2 rows are finished" in capsys.readouterr().out) == reused
    assert {row["frame_count"] for row in json.loads(Path("a.json").read_text())["images"]} == {2}


def test_two_colour_conversions_are_never_compared(capsys):
    write(NAME, moving(4))
    settings = {"a": {}, "b": {"matrix": "BT.601"}, "d": {"colour_range": "limited"}}
    for name, each in settings.items():
        evaluate("x264:22,30,38", "data", f"{name}.json", name=name, workers=1, **each)
    for other in ("b.json", "d.json"):
        assert main(["bdrate", "a.json", other, "--across-protocols"]) == 2
        assert main(["report", "a.json", other, "--out", "report"]) == 2
        assert capsys.readouterr().err.count("with the same --matrix") == 2


def measured(name, **settings):
    evaluate("x264:24,36", "data", f"{name}.json", name=name, **PSNR, **settings)
    return f"{name}.json"


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("intra_period", 1, "the intra period is first frame only for a, and 1 for b"),
        ("frames", 3, "the frame count is all for a, and up to 3 for b"),
        ("chroma", "nearest", "the chroma filter is bicubic for a, and nearest for b"),
    ],
)
def test_unlike_protocols_are_compared_only_on_request_and_anchors_follow(key, value, said, capsys):
    write(NAME, moving(4))
    pair = measured("a"), measured("b", **{key: value})
    for command in (["bdrate", *pair], ["report", *pair, "--out", "report"]):
        assert main(command) == 2
        error = capsys.readouterr().err
        assert said in error and f"the same --{key.replace('_', '-')}." in error
    assert main(["bdrate", *pair, "--across-protocols"]) == 0
    assert f"Compared across protocols: {said}." in capsys.readouterr().out
    assert bd_rate("x264:24,36", "b.json").rate == pytest.approx(0, abs=1e-9)
    with pytest.raises(InputError, match="other weights or settings"):
        measured("a", **{key: value})


@pytest.mark.slow
def test_a_report_across_protocols_says_so_on_its_page_and_in_its_tables():
    write(NAME, moving(4))
    pair = measured("a"), measured("b", intra_period=1)
    assert main(["report", *pair, "--out", "r", "--across-protocols", "--no-crops"]) == 0
    files = [Path("r/index.html"), *Path("r/tables").glob("*bd*")]
    assert len(files) > 2 and all("Compared across protocols" in f.read_text() for f in files)


def test_settings_that_code_the_clips_alike_are_one_protocol():
    write(NAME, moving(4))
    others = measured("b", intra_period=4, frames=4), measured("c", frames=96, reset_period=2)
    for other in others:
        assert bd_rate(measured("a"), other).rate == pytest.approx(0, abs=1e-9)


def test_the_reset_period_counts_between_two_learned_codecs():
    write(NAME, moving(4))
    for name, period in (("a", 0), ("b", 2)):
        result = json.loads(Path(measured(name, reset_period=period)).read_text())
        result["points"] = [point | {"model_digest": name} for point in result["points"]]
        Path(f"{name}.json").write_text(json.dumps(result))
    with pytest.raises(InputError, match="reset period is never for a, and 2 for b"):
        bd_rate("a.json", "b.json")


def stating(path, word, top=100):
    return write(
        path, moving(2, top=top), "W80 H64 F25:1" + (f" XCOLORRANGE={word}" if word else "")
    )


def test_each_clip_is_scored_in_the_range_that_it_states_unless_one_is_given(capsys):
    for name, word in (("a", "LIMITED"), ("b", "FULL"), ("c", None)):  # the very same samples
        stating(f"data/{name}.y4m", word)
    result = evaluate("x264:30", "data", "out.json", keep="kept", **PSNR)
    assert "header" not in capsys.readouterr().err
    assert result["protocol"]["video"]["colour_range"] == "auto"
    assert [row["colour_range"] for row in result["images"]] == ["limited", "full", "full"]
    for row, tag in zip(result["images"], (1, 2, 0), strict=True):
        given = evaluate("x264:30", "data/c.y4m", colour_range=row["colour_range"], **PSNR)
        assert [row["psnr-rgb"]] == given["results"]["psnr-rgb"]
        with av.open(next(Path("kept").rglob(row["name"]))) as kept:
            assert kept.streams.video[0].color_range == tag
    limited, full, _ = (row["psnr-rgb"] for row in result["images"])
    assert full - limited == pytest.approx(20 * np.log10(255 / 219), abs=0.3)
    as_compressai = evaluate("x264:30", "data", "out.json", colour_range="full", force=True, **PSNR)
    assert {row["psnr-rgb"] for row in as_compressai["images"]} == {full}
    assert "against the header of a.y4m" in capsys.readouterr().err


def test_a_row_is_not_reused_once_its_clip_states_another_range():
    before = evaluate("x264:30", stating("a.y4m", None), "out.json", **PSNR)
    after = evaluate("x264:30", stating("a.y4m", "LIMITED"), "out.json", force=True, **PSNR)
    assert [r["protocol"]["video"]["colour_range"] for r in (before, after)] == ["full", "limited"]
    assert after["results"]["psnr-rgb"] < before["results"]["psnr-rgb"]


@pytest.mark.slow
def test_curves_are_compared_by_the_ranges_that_were_used_and_reopened_with_them():
    def measure(name, first, second, **options):
        stating("data/a.y4m", first), stating("data/b.y4m", second, top=300)
        evaluate("x264:24,36", "data", f"{name}.json", name=name, **PSNR, **options)

    measure("silent", None, None)
    measure("mixed", "LIMITED", None)
    assert bd_rate("x264:24,36", "mixed.json").rate == pytest.approx(0, abs=1e-9)
    measure("swapped", None, "LIMITED")
    measure("stated", "LIMITED", "LIMITED")
    measure("overruled", "LIMITED", "LIMITED", colour_range="full")
    for anchor in ("silent.json", "x264:24,36"):
        assert bd_rate(anchor, "overruled.json").rate == pytest.approx(0, abs=1e-9)
    for pair in (("stated", "overruled"), ("mixed", "stated"), ("mixed", "swapped")):
        with pytest.raises(InputError, match="--colour-range"):
            bd_rate(*(f"{name}.json" for name in pair))


@pytest.mark.parametrize("fps", [120, 30])
def test_a_result_on_uvg_meets_the_published_curves_whatever_its_frame_rate(fps):
    names = [f"{name}_1920x1080_{fps}fps_420_8bit_YUV.yuv" for name in UVG]
    result = json.loads(Path(ours("a.json", [1] * 7, names, (1920, 1080))).read_text())
    for row in result["images"]:
        row["frames"] = [{"psnr-rgb": row["psnr-rgb"]}]
    # Half the published rates of x264 at CRF 37, 32, 27 and 22.
    rates = [rate / 2 for rate in (3591.86, 6685.89, 13645.81, 36306.75)]
    result["results"]["bitrate"] = [rate * fps / 120 for rate in rates]
    result["results"]["bpp"] = [1000 * rate / (1920 * 1080 * 120) for rate in rates]
    result["results"]["psnr-rgb"] = [32.1239, 34.1377, 35.9926, 37.8497]
    video = {"intra_period": 0, "frames": None, "matrix": "bt709", "colour_range": "full"}
    Path("a.json").write_text(json.dumps(result | {"protocol": {"video": video}}))
    with pytest.raises(InputError, match="x264@uvg is the published curve"):
        bd_rate("x264", "a.json")
    with pytest.raises(InputError, match="intra period is 250 for x264"):
        bd_rate("x264@uvg", "a.json")
    found = bd_rate("x264@uvg", "a.json", across_protocols=True)
    assert found.images == "UVG" and found.rate == pytest.approx(-50, abs=0.5)
    assert "does not state its colour matrix" in " ".join(bd_rate("vtm", "a.json").notes)


@pytest.mark.parametrize(
    ("sources", "data", "options", "message"),
    [
        ("webp:50", "data", {}, "is video. Its sources are"),
        ("x264:30", "empty", {}, r"For video, .* \.y4m"),
        ("x264:30", "sample:test", {}, "no video at"),
        (["x264:30", "webp:50"], "data", {}, "Evaluate them apart"),
        ("webp:50", "sample:test", {"frames": 3}, "a setting for video"),
        ("x264:60", "data", {}, "from 1 to 51"),
        ("x264:30", "data", {"matrix": "bt470"}, "matrix: expected 'auto', 'bt709'"),
        ("x264:30", "odd_81x64.yuv", {}, "whole chroma samples"),
    ],
)
def test_what_does_not_fit_is_refused(sources, data, options, message):
    write(NAME, moving(1))
    Path("empty").mkdir()
    write("odd_81x64.yuv", moving(1, 64, 81))
    with pytest.raises(InputError, match=message):
        evaluate(sources, data, **options)


def test_a_missing_pyav_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="pip install 'av>="):
        evaluate("x265:30", write(NAME, moving(1)))
