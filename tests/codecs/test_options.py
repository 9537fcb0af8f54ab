"""A standard codec's options: how they are written, what they do, and what a result records."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Annotated, Literal

import av
import numpy as np
import pytest
from clips import moving, packets, write
from coding import photo, save
from curve_files import stored_run
from PIL import Image
from pydantic import Field

from compressai_runner import CODECS, InputError, bd_rate, evaluate
from compressai_runner.cli import main
from compressai_runner.codecs.sources import open_source
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.codecs.standard.registry import runs_programs
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.curves.result.tuning import caveats, source_of
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.reports.measuring import measured
from compressai_runner.scoring.references import is_of, reference_codecs

PSNR = {"metrics": ["psnr-rgb"], "workers": 1}


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(CODECS, "entries", dict(CODECS.entries))
    return CODECS.register


@pytest.mark.parametrize(
    ("typed", "source", "label"),
    [
        ("JPG:20", "jpeg:20", "JPEG"),
        ("webp:20:method=4", "webp:20", "WebP"),
        (
            "jpeg:20:Optimize=Yes, subsampling=4:4:4",
            "jpeg:20:subsampling=444,optimize=true",
            "JPEG (444, optimize)",
        ),
        ("avif:20", "avif:20:tune=psnr", "AVIF (psnr)"),
        ("AVIF:SPEED=4,TUNE=SSIM", "avif:10:tune=ssim,speed=4", "AVIF (ssim, speed 4)"),
        ("j2k:24.5", "jpeg2000:24.5:tune=psnr", "JPEG 2000 (psnr)"),
        ("x264:30", "x264:30:tune=psnr", "x264 (psnr)"),
        ("x265:30:tune=psy", "x265:30:tune=psy", "x265 (psy)"),
        ("x265:30:preset=slow,tune=psnr", "x265:30:tune=psnr,preset=slow", "x265 (psnr, slow)"),
        ("hevc:depth=8", "hevc:17:tune=psnr,depth=8", "HEVC (psnr, depth 8)"),
    ],
)
def test_a_points_source_and_label_state_its_options(typed, source, label):
    codec = open_source(typed)[0]
    assert codec.origin == {"source": source, "label": label}
    (again,) = open_source(source)
    assert again.describe() == codec.describe() == pickle.loads(pickle.dumps(codec)).describe()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("avif:20:sped=4", "no option 'sped'. Did you mean 'speed'"),
        ("avif:20:psnr", "no option 'psnr'. Choose from: speed, subsampling, tune"),
        ("avif:tune=vmaf", "tune cannot be 'vmaf'. Choose from: psnr, ssim, perceptual"),
        ("avif:speed=11", "speed: expected less than or equal to 10"),
        ("avif:speed=1.5", "speed: expected a valid integer"),
        ("avif:speed=", "speed has no value"),
        ("avif:speed=1,Speed=2", "speed is given twice"),
        ("avif:20,tune=psnr", "in this order: avif:1,2,3:key=value"),
        ("avif:tune=psnr:20,50", "in this order"),
        ("avif:20:50", "in this order"),
        ("hevc:22.5", "HEVC's QP is a whole number from 0 to 51"),
        ("x265:preset=slow:bframes=3", "preset cannot be"),
    ],
)
def test_a_wrong_option_is_refused_with_the_cure(source, message):
    with pytest.raises(InputError, match=message):
        open_source(source)


@pytest.mark.parametrize(
    ("source", "kind", "arguments"),
    [
        ("jpeg:40", "JPEG", {}),
        ("jpeg:40:subsampling=444,optimize=true", "JPEG", {"subsampling": 0, "optimize": True}),
        ("webp:40:method=1", "WEBP", {"method": 1}),
        ("avif:40", "AVIF", {"subsampling": "4:4:4", "advanced": [("tune", "psnr")]}),
        ("avif:40:tune=perceptual", "AVIF", {"subsampling": "4:4:4"}),
        ("avif:40:tune=perceptual,speed=9,subsampling=420", "AVIF", {"speed": 9}),
    ],
)
def test_the_file_is_what_pillow_writes_with_those_arguments(source, kind, arguments):
    image, file = Image.fromarray(photo().permute(1, 2, 0).numpy()), io.BytesIO()
    image.save(file, kind, quality=40, max_threads=1, **arguments)
    assert open_source(source)[0].encode(photo()).data == file.getvalue()


@pytest.mark.slow
def test_jpeg2000_tuned_as_ffmpeg_gives_the_published_point(outside_data):
    published = json.loads((outside_data / "curves/kodak/jpeg2000.json").read_text())["results"]
    ours = evaluate("jpeg2000:40:tune=ffmpeg", outside_data / "kodak", **PSNR)["results"]
    assert ours["bpp"] == pytest.approx([published["bpp"][3]], rel=0.002)
    assert ours["psnr-rgb"] == pytest.approx([published["psnr-rgb"][3]], abs=0.02)


@pytest.mark.parametrize("tune", ["psy", "psnr", "ssim"])
@pytest.mark.parametrize("name", ["x264", "x265"])
def test_a_tuning_is_the_encoders_own_and_stays_low_delay(name, tune):
    """The encoders list their settings in a stream, where those of their own `tune` can be read."""
    clip = open_clip(write("a.y4m", moving(3), "W80 H64 F25:1 C420"), "a")
    (codec,) = open_source(f"{name}:30:tune={tune}")
    assert all(packets(codec, clip))

    def listed(tune, parameters):
        coder = av.CodecContext.create(f"lib{name}", "w")
        coder.width, coder.height, coder.pix_fmt, coder.time_base = 64, 64, "yuv420p", 1
        coder.options = {f"{name}-params": parameters} | ({} if tune == "psy" else {"tune": tune})
        frame = av.VideoFrame.from_ndarray(np.zeros((96, 64), "u1"), "yuv420p")
        stream = b"".join(map(bytes, coder.encode(frame) + coder.encode(None)))
        return re.findall(rb" (?:psy|aq)[\w-]*=[\d.:]+", stream)

    settings = codec.describe()
    no_lookahead = {"x264": "mbtree=0", "x265": "cutree=0:log-level=none"}
    ours = listed(settings["tune"], settings["parameters"].replace("info=0", "info=1"))
    assert ours and ours == listed(tune, no_lookahead[name])


def test_a_users_keyword_only_parameters_are_options(register, capsys):
    @register("mine", settings=[20], title="Mine")
    def mine(
        quality,
        unrelated=None,
        *,
        tune: Literal["psnr", "eyes"] = "eyes",
        boost: Annotated[int, Field(ge=0)] = 0,
        gain=1.0,
        program="cjpeg",
    ):
        codec = PillowCodec("JPEG", int(quality * gain) + boost)
        codec.identity, codec.describe = lambda: "always the same", dict
        return codec

    save(photo(), "a.png")
    plain = evaluate("mine", "a.png", "out.json", **PSNR)
    result = evaluate("Mine:Gain=1.5,boost=10", "a.png", "out.json", force=True, **PSNR)
    assert (plain["name"], result["name"]) == ("Mine (eyes)", "Mine (eyes, boost 10, gain 1.5)")
    assert result["points"][0]["source"] == "mine:20:tune=eyes,boost=10,gain=1.5"
    assert result["results"]["bpp"] == evaluate("jpeg:40", "a.png", **PSNR)["results"]["bpp"]
    with pytest.raises(InputError, match="no option 'unrelated'"):
        open_source("mine:unrelated=1")
    assert not runs_programs("mine:20:tune=psnr,boost=1,gain=2")
    assert runs_programs("mine:20:program=other")


def test_an_early_avif_result_keeps_its_meaning_and_is_not_reused():
    like = Path("like.json")
    evaluate("jpeg:20", save(photo(), "a.png"), like, **PSNR)
    early = evaluate("avif:30:tune=perceptual", "a.png", **PSNR)
    (point,) = early["points"]
    assert "advanced" not in point
    point["source"] = "avif:30"
    (codec,) = open_source(source_of(point))
    assert len(codec.encode(photo()).data) == early["images"][0]["bytes"]

    kept = Path("kept.json")
    kept.write_text(json.dumps(early))
    assert is_of(read_result(kept), reference_codecs("avif:30:tune=perceptual"))
    assert not is_of(read_result(kept), reference_codecs("avif:30"))
    curve = measured("avif:30", read_result(like), ["psnr-rgb"])
    assert curve.name == "AVIF (psnr)"

    kept.write_text(json.dumps(early))
    (row,) = evaluate("avif:30", "a.png", kept, force=True, **PSNR)["images"]
    assert row["bytes"] == curve.points[0].rows[0]["bytes"] != early["images"][0]["bytes"]


@pytest.mark.slow
def test_x264_tuned_for_psnr_gains_nothing_on_the_default_and_much_on_psy(outside_data):
    clip = outside_data / "video/raw/carphone_176x144_24f.y4m"
    evaluate("x264:22,27,32,37:tune=psnr", clip, "tuned.json", frames=8, **PSNR)
    assert bd_rate("x264:22,27,32,37", "tuned.json").rate == pytest.approx(0, abs=1e-9)
    found = bd_rate("x264:22,27,32,37:tune=psy", "tuned.json")
    assert found.names == ("x264 (psy, measured)", "x264 (psnr)") and found.rate < -3


def test_x264_as_it_was_tuned_before_is_not_reused_for_the_default():
    clip = write("a.y4m", moving(2), "W80 H64 F25:1")
    crfs = "17,22,27,32,37,42,47,51"
    stored_run("run", {}, 1)
    tuned = evaluate(f"x264:{crfs}:tune=psnr", clip, "like.json", **PSNR)["results"]["bpp"]
    Path("run/eval/infer.json").write_bytes(Path("like.json").read_bytes())
    kept = Path("run/eval/references/infer/x264.json")
    assert evaluate(f"x264:{crfs}:tune=psy", clip, kept, **PSNR)["results"]["bpp"] != tuned
    Path("rows.json").write_bytes(kept.read_bytes())
    assert (
        evaluate(f"x264:{crfs}", clip, "rows.json", force=True, **PSNR)["results"]["bpp"] == tuned
    )
    assert bd_rate("x264", "run").rate == pytest.approx(0, abs=1e-9)


def test_jpeg_xl_has_a_bd_rate_in_psnr_only_on_purpose():
    pytest.importorskip("pillow_jxl")
    evaluate("jpeg:20,90", save(photo(164, 164), "a.png"), "jpeg.json", workers=1)
    plain = evaluate("jxl:30,80:effort=3", "a.png", "jxl.json", workers=1)
    for pair in (("jxl.json", "jpeg.json"), ("jpeg.json", "jxl.json")):
        with pytest.raises(InputError, match="measure jxl:untuned=true"):
            bd_rate(*pair)
    assert bd_rate("jxl.json", "jpeg.json", metric="ms-ssim").names[0] == "JPEG XL (effort 3)"
    meant = evaluate("jxl:30,80:effort=3,untuned=true", "a.png", "jxl.json", force=True, **PSNR)
    assert meant["results"]["bpp"] == plain["results"]["bpp"]
    assert bd_rate("jxl.json", "jpeg.json").names[0] == "JPEG XL (effort 3, untuned)"


@pytest.mark.slow
def test_a_runs_summary_claims_no_saving_over_untuned_jpeg_xl(tiny, photos, capsys):
    pytest.importorskip("pillow_jxl")
    references = "callbacks.rd_plot.references=['jxl:5,80', 'jpeg:5,80']"
    infer = f"loaders.infer.path={photos}/test/0.png"
    assert main(["train", "--config", str(tiny), "steps=1", infer, references]) == 0
    said = capsys.readouterr().out
    assert "JPEG XL cannot be tuned for PSNR" in said
    assert re.findall(r"  (JPEG[ XL]*?) +[\d.]+ bpp at", said) == ["JPEG"]


def test_a_reference_with_options_gets_the_wide_settings():
    assert [codec.crf for codec in reference_codecs("X264:tune=psnr")][-2:] == [47, 51]
    assert [codec.crf for codec in reference_codecs("x264:30:tune=psnr")] == [30]


@pytest.mark.parametrize(
    ("settings", "source", "said"),
    [
        ({"codec": "WebP", "quality": 5}, "webp:5", ""),
        ({"codec": "AVIF", "source": "avif:20"}, "avif:20:tune=perceptual", "avif:tune=psnr is"),
        ({"codec": "AVIF", "source": "avif:20:tune=psnr"}, "avif:20:tune=psnr", ""),
        ({"codec": "x265", "source": "x265:30"}, "x265:30:tune=psy", "x265:tune=psnr is"),
        ({"codec": "JPEG 2000", "source": "jpeg2000:8"}, "jpeg2000:8:tune=psnr", "tune=ffmpeg"),
        ({"codec": "JPEG XL", "source": "jxl:50"}, "jxl:50", "not tuned for PSNR"),
        ({"codec": "ScaleHyperprior", "source": "runs:3"}, "runs:3", ""),
        ({"codec": ["AVIF"], "source": {"a": 1}}, None, ""),
        ({"codec": "JPEG", "quality": "1:optimize=1"}, None, ""),
        ({}, None, ""),
    ],
)
def test_stored_settings_give_their_source_and_caveats(settings, source, said):
    assert source_of(settings) == source
    assert [said in text for text in caveats("It", settings)] == [True] * bool(said)
