"""Outside encoders: templates with libaom's real programs, and VTM with a stand-in for its own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import yaml
from clips import frames_held, moving, write
from coding import photo, save
from compressai.transforms.functional import rgb2ycbcr

from compressai_runner import InputError, RunError, evaluate, report
from compressai_runner.cli import main
from compressai_runner.codecs.sources import open_source
from compressai_runner.codecs.standard.registry import runs_programs
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.reports.measuring import NotAtHand, measured
from compressai_runner.scoring.matching import matched

AOM = Path(__file__).parents[2] / "examples/aom.yaml"
AOM_VIDEO = AOM.with_name("aom-video.yaml")
PSNR = {"metrics": ["psnr-rgb"], "workers": 1}
needs_aom = pytest.mark.skipif(not shutil.which("aomenc"), reason="needs Debian's aom-tools")

# It stores the samples as they are, and records how it was called.
STAND_IN = """\
#!{python} -IS
import json, sys
arguments = sys.argv[1:]
with open({log!r}, "a") as log:
    print(json.dumps(arguments), file=log)
given = dict(zip(arguments, arguments[1:]))
source, target = ("-i", "-b") if "Encoder" in sys.argv[0] else ("-b", "-o")
with open(given[source], "rb") as old, open(given[target], "wb") as new:
    new.write(old.read())
"""


@pytest.fixture(autouse=True)
def image(in_own_folder, monkeypatch):
    monkeypatch.delenv("COMPRESSAI_RUNNER_VTM", raising=False)
    save(photo(35, 45), "a.png")


def template(**keys):
    """Write a template whose codec copies the file, but for `keys`, and return its source."""
    copying = {
        "format": "png",
        "encode": ["env", "Q={setting}", "cp", "{input}", "{bitstream}"],
        "decode": ["cp", "{bitstream}", "{output}"],
    }
    Path("Copy, v2.yaml").write_text(yaml.safe_dump(copying | keys))
    return "command:1:template=Copy, v2.yaml"


@pytest.fixture
def vtm(tmp_path):
    for name in ("bin/EncoderAppStatic", "bin/DecoderAppStatic", "cfg/encoder_intra_vtm.cfg"):
        (file := tmp_path / "My VTM" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(STAND_IN.format(python=sys.executable, log=str(tmp_path / "calls")))
        file.chmod(0o755)
    return tmp_path / "My VTM"


@needs_aom
def test_the_example_scores_aomencs_own_file():
    result = evaluate(f"command:10,50:template={AOM}", "a.png", keep="kept", workers=2)
    assert result["name"] == "AV1 aomenc"
    low, high = result["results"]["psnr-rgb"]
    assert 25 < low < 38 < high
    (file,) = Path("kept", result["points"][1]["kept"]).glob("*.obu")
    assert result["images"][1]["bytes"] == file.stat().st_size
    with av.open(file) as stream:  # dav1d, which is another decoder
        (frame,) = stream.decode()
    luma = np.frombuffer(frame.planes[0], "<u2").reshape(35, -1)[:, :45]
    assert np.abs(luma / 1023 - rgb2ycbcr(photo(35, 45) / 255)[0].numpy()).mean() < 0.01


@needs_aom
def test_the_template_in_the_docs_works():
    page = (AOM.parents[1] / "docs/evaluate/standard-codecs.md").read_text()
    Path("av1.yaml").write_text(page.partition("```yml")[2].partition("```")[0])
    (row,) = evaluate("command:20:template=av1.yaml", "a.png", **PSNR)["images"]
    assert row["psnr-rgb"] > 33


@needs_aom
@pytest.mark.parametrize("raw", ["yuv", "y4m"])
def test_aomenc_takes_an_odd_image_in_420(raw):
    size = ["--width={width}", "--height={height}"] * (raw == "yuv")
    encode = ["aomenc", "--allintra", "--end-usage=q", "--cq-level={setting}", *size, "--ivf"]
    source = template(
        format=raw,
        subsampling="4:2:0",
        encode=[*encode, "-o", "{bitstream}", "{input}"],
        decode=["aomdec", *["--rawvideo"] * (raw == "yuv"), "-o", "{output}", "{bitstream}"],
    )
    (row,) = evaluate(source, "a.png", **PSNR)["images"]
    assert row["psnr-rgb"] > 38 and row["header_bytes"] == 4 * (raw == "yuv")


@needs_aom
def test_a_failing_encoder_is_quoted_without_a_traceback(capsys):
    command = ["evaluate", f"command:99:template={AOM}", "--data", "a.png", "--out", "a.json"]
    assert main(command) == 1
    said = capsys.readouterr().err
    assert "aomenc ended with status 1" in said and "cq_level" in said and "Traceback" not in said


@pytest.mark.parametrize("raw", ["png", "ppm"])
def test_arguments_pass_through_no_shell_and_the_source_opens_anywhere(raw, monkeypatch, tmp_path):
    odd = f"Q={{setting}}; touch {tmp_path}/shell"
    source = template(format=raw, encode=["env", odd, "cp", "{input}", "{bitstream}"])
    result = evaluate(source, "a.png", **PSNR)
    assert (result["name"], result["results"]["psnr-rgb"]) == ("Copy, v2", [100])
    assert not Path("shell").exists()
    monkeypatch.chdir("/")
    assert open_source(result["points"][0]["source"])[0].describe()["format"] == raw


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"decode": ["no-such-decoder", "{bitstream}", "{output}"]}, "no program no-such-decoder"),
        ({"decode": "cp {bitstream} {output}"}, "decode: expected a list"),
        ({"decode": ["cp", {"bitstream": None}]}, "put quotes around argument 1"),
        ({"decode": ["cp", "{input}", "{output}"]}, "has no placeholder {input}"),
        ({"encode": ["cp", "{input}", "{bitstream}"]}, "does not use {setting}"),
        ({"fromat": "png"}, "Did you mean 'format'"),
        ({"depth": 10}, "depth: a png file is 8-bit RGB"),
        ({"suffix": "/../x"}, "suffix: expected a file's ending"),
    ],
)
def test_a_wrong_template_is_refused_with_the_cure(keys, message):
    with pytest.raises(InputError, match=message):
        open_source(template(**keys))


def test_a_template_and_its_numbers_are_required():
    for source, message in {
        "command:1": "needs the option template",
        "command:template=a.yaml": "as in command:1,2,3:template=a.yaml",
        "command:1:template=a.yaml": "cannot read .*a.yaml",
    }.items():
        with pytest.raises(InputError, match=message):
            open_source(source)


@pytest.mark.parametrize(
    ("raw", "program", "message"),
    [
        ("png", ["false"], "false ended with status 1"),
        ("png", ["true"], "true wrote nothing to output.png"),
        ("png", ["dd", "count=1"], "did not write one image as png"),
        ("y4m", ["dd", "count=1"], "y4m, 4:4:4, 8 bit: output.y4m: it is cut"),
        ("yuv", ["dd", "count=1"], "it has 512 bytes, and 45x35 takes 4,725"),
    ],
)
def test_a_decoders_missing_or_short_output_is_an_error(raw, program, message):
    source = template(format=raw, decode=[*program, "if={bitstream}", "of={output}"])
    with pytest.raises(RunError, match=message):
        evaluate(source, "a.png", **PSNR)


def test_nothing_is_reused_once_a_file_that_the_template_names_has_changed(capsys):
    source = template(encode=["env", "Q={setting}", "C={folder}/c", "cp", "{input}", "{bitstream}"])
    for content, reused in (("a", False), ("a", True), ("b", False)):
        Path("c").write_text(content)
        evaluate(source, "a.png", "out.json", force=True, **PSNR)
        assert ("finished already" in capsys.readouterr().out) == reused
        measured(source, read_result(Path("out.json")), ["psnr-rgb"])
        assert ("Measuring" not in capsys.readouterr().out) == reused


def test_vtm_gets_compressais_arguments_and_planes(vtm):
    (codec,) = open_source(f"vtm:32:path={vtm}")
    assert codec.origin == {"source": f"vtm:32:path={vtm}/bin", "label": "VTM"}
    encoded = codec.encode(pixels := photo(35, 45))
    planes = np.frombuffer(encoded.data[-encoded.payload_bytes :], "u1").reshape(3, 35, 45)
    assert np.abs(planes - 255 * rgb2ycbcr(pixels / 255).numpy()).max() < 1.001
    decoded = open_source(codec.origin["source"])[0].decode(encoded.data)
    assert (decoded.int() - pixels).abs().max() <= 1

    encoder, decoder = map(json.loads, Path("calls").read_text().splitlines())
    assert dict(zip(encoder[:-3:2], encoder[1:-3:2], strict=True)) | {"-i": "", "-b": ""} == {
        "-c": f"{vtm}/cfg/encoder_intra_vtm.cfg", "-i": "", "-b": "", "-o": "/dev/null",
        "-q": "32", "-wdt": "45", "-hgt": "35", "-fr": "1", "-f": "1",
    }  # fmt: skip
    assert encoder[0] == "-c" and (decoder[::2], decoder[-1]) == (["-b", "-o", "-d"], "8")
    assert encoder[-3:] == [
        "--InputChromaFormat=444",
        "--InputBitDepth=8",
        "--ConformanceWindowMode=1",
    ]


def test_vtm_in_10_bits_loses_nothing_to_the_colour_conversion(vtm):
    Path("own.cfg").touch()
    (codec,) = open_source(f"vtm:32:path={vtm},depth=10,config=own.cfg")
    assert codec.origin["label"] == "VTM own (depth 10)"
    assert torch.equal(codec.decode(codec.encode(photo()).data), photo())


@pytest.mark.parametrize(("variable", "place"), [("PATH", "bin"), ("COMPRESSAI_RUNNER_VTM", "")])
def test_vtm_is_found_by_the_environment(vtm, monkeypatch, variable, place):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"path=FOLDER.*published curve, write plain vtm"):
        open_source("vtm:32")
    monkeypatch.setenv(variable, str(vtm / place))
    assert open_source("vtm:32")[0].origin["source"] == f"vtm:32:path={vtm}/bin"
    (vtm / "cfg/encoder_intra_vtm.cfg").unlink()
    with pytest.raises(InputError, match="Add the option config=FILE"):
        open_source("vtm:32")


@needs_aom
@pytest.mark.parametrize(("tag", "period"), [("420", 0), ("444p10", 3)])
def test_the_example_for_clips_scores_aomencs_own_stream_in_low_delay(tag, period):
    frames, source = (
        moving(5, chroma=tag[:3], depth=int(tag[4:] or 8)),
        f"command:30:template={AOM_VIDEO}",
    )
    clip = write("a.y4m", frames, f"W80 H64 F25:1 C{tag}")
    (row,) = evaluate(source, clip, keep="kept", intra_period=period, **PSNR)["images"]
    (file,) = Path("kept").rglob("*.obu")
    assert row["bytes"] == file.stat().st_size
    with av.open(file) as stream:  # dav1d, which is another decoder
        decoded = list(stream.decode())
    assert [n for n, frame in enumerate(decoded) if frame.key_frame] == [*range(0, 5, period or 5)]
    for (y, *_), frame, scores in zip(frames, decoded, row["frames"], strict=True):
        luma = np.frombuffer(frame.planes[0], y.dtype).reshape(64, -1)[:, :80]
        error = np.mean((luma.astype(float) - y) ** 2)
        assert scores["psnr-y"] == pytest.approx(
            10 * np.log10((2 ** row["bit_depth"] - 1) ** 2 / error)
        )
    evaluate(source, clip, keep="short", intra_period=period, frames=2, **PSNR)
    assert file.read_bytes().startswith(next(Path("short").rglob("*.obu")).read_bytes())


@needs_aom
@pytest.mark.slow
def test_a_report_measures_an_outside_anchor_on_clips_and_shows_its_crops():
    evaluate("x264:24,36", write("a.y4m", moving(5), "W80 H64 F25:1"), "ours.json", **PSNR)
    anchor = f"command:20,50:template={AOM_VIDEO}"
    page = report("ours.json", anchor, "out", run_code=True).read_text()
    assert "AV1 aomenc (measured)" in page and "pixels from (" in page and "no crop" not in page


def test_an_outside_encoders_clip_is_never_all_in_memory(monkeypatch):
    most = frames_held(monkeypatch)
    result = evaluate(template(format="y4m"), write("a.y4m", moving(20), "W80 H64"), **PSNR)
    assert result["images"][0]["left_out"]["psnr-y"] == 20 and max(most) <= 6


@pytest.mark.parametrize(
    ("keys", "period", "message"),
    [
        ({"format": "png"}, 0, "Clips need `format: y4m`"),
        ({"format": "yuv"}, 0, "is set to the subsampling 444. Set that to 420"),
        ({"depth": 10}, 0, "is set to the depth 10"),
        ({}, 2, "does not use {intra_period}"),
        ({"decode": ["dd", "bs=7750", "count=1", "if={bitstream}", "of={output}"]}, 0, "2 frames"),
    ],
)
def test_a_template_that_does_not_fit_a_clip_is_refused(keys, period, message):
    clip = write("a.y4m", moving(2), "W80 H64")
    with pytest.raises((InputError, RunError), match=message):
        evaluate(template(**{"format": "y4m"} | keys), clip, intra_period=period, **PSNR)


@pytest.mark.parametrize(("period", "given"), [(0, -1), (32, 32)])
def test_vtm_codes_a_clips_own_planes_with_its_config_for_low_delay(vtm, period, given):
    (vtm / "cfg/encoder_lowdelay_vtm.cfg").touch()
    clip = write("a_80x64_50fps_420_10bit.yuv", moving(3, depth=10))
    evaluate(f"vtm:32:path={vtm}", clip, keep="kept", intra_period=period, frames=2, **PSNR)
    assert next(Path("kept").rglob("*.bin")).read_bytes() == clip.read_bytes()[: 2 * 80 * 64 * 3]
    encoder, decoder = map(" ".join, map(json.loads, Path("calls").read_text().splitlines()))
    assert encoder.startswith(f"-c {vtm}/cfg/encoder_lowdelay_vtm.cfg") and decoder[-5:] == "-d 10"
    assert (
        "-wdt 80 -hgt 64 -fr 50 -f 2 --InputChromaFormat=420 --InputBitDepth=10 "
        f"--IntraPeriod={given} --Level=6.2 --DecodingRefreshType=2"
    ) in encoder
    with pytest.raises(InputError, match=r"not 12\. For another, add config"):
        evaluate(f"vtm:32:path={vtm}", clip, intra_period=12)


def test_sources_that_run_programs_are_known_without_opening_them(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    assert all(map(runs_programs, ["vtm", " VTM:32", "command:1:template=x", "Command:nonsense"]))
    assert not any(map(runs_programs, ["avif:20:speed=4", "hevc:30:x=y", "runs/vtm", ""]))
    assert matched(template(), photo(), 1) is None


def test_without_the_images_a_kept_anchor_counts_only_while_its_template_is_the_same(monkeypatch):
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", "cache")
    source = template()
    evaluate("jpeg:50", "a.png", "out.json", **PSNR)
    like = read_result(Path("out.json"))
    first = measured(source, like, ["psnr-rgb"])
    Path("a.png").unlink()
    assert measured(source, like, ["psnr-rgb"]).points == first.points
    assert template(encode=["env", "Q={setting}", "cp", "-f", "{input}", "{bitstream}"]) == source
    with pytest.raises(NotAtHand, match="is gone"):
        measured(source, like, ["psnr-rgb"])
