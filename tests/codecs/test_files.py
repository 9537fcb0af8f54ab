"""`encode` and `decode` of several files, and of clips."""

import io
import json
import re
import shutil
import zlib
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import msgpack
import numpy as np
import pytest
import torch
from clips import coded, moving, write
from coding import lively, photo, save
from compressai.registry import MODELS
from small_ssf import Small

from compressai_runner import export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned import files
from compressai_runner.codecs.learned.formats import clip_file
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.schedule import Schedule
from compressai_runner.media.images.reading import read_image
from compressai_runner.models.restoring import rescale_activations
from compressai_runner.support.errors import InputError

CLIP = "a_96x80_30fps_420_8bit.yuv"
SMALL = ["--model", "small_ssf.Small"]


@pytest.fixture
def images(untried_exports):
    torch.save(lively("bmshj2018-factorized").state_dict(), "w.pth")
    export("bmshj2018-factorized:w.pth", "b")
    Path("in/deep").mkdir(parents=True)
    names = ("a.png", "b.v2.BMP", "deep/a.png")
    return {name: save(photo(60, 70, top=50 * n), f"in/{name}") for n, name in enumerate(names)}


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def test_a_folder_goes_to_a_folder_and_back_as_each_file_would_alone(images):
    for _ in range(2):  # its own files may be replaced
        assert main(["encode", "b", "in", "coded"]) == main(["decode", "b", "coded", "out"]) == 0
    assert files_in("coded") == ["a.bin", "b.v2.bin", "deep/a.bin"]
    codec = load_bundle("b")
    for name, path in images.items():
        data = codec.encode(read_image(Path(path)).pixels).data
        assert Path("coded", name).with_suffix(".bin").read_bytes() == data
        decoded = read_image(Path("out", name).with_suffix(".png")).pixels
        assert torch.equal(decoded, codec.decode(data))


def test_the_last_word_is_a_folder_for_several_files_or_if_it_looks_like_one(images):
    assert main(["encode", "b", "in/a.png", "--force", "in/b.v2.BMP", "two"]) == 0
    assert (
        main(["encode", "b", "in/a.png", "one/"])
        == main(["encode", "b", "in/b.v2.BMP", "one"])
        == 0
    )
    assert files_in("one") == files_in("two") == ["a.bin", "b.v2.bin"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["encode", "in/a.png", "in/deep/a.png", "new"], "would both become new/a.bin"),
        (["encode", "in/a.png", "in/b.v2.BMP", "in/deep/a.png"], "name a folder to write to last"),
        (["encode", "in/a.png", "in/c.png", "new"], "there is no file in/c.png"),
        (["encode", "in", "new", "--frames", "2"], "frames is a setting for video"),
        (["encode", "in/a.png", "b/c/"], "b is in the way of a folder"),
        (["decode", "in", "new"], "in holds no .bin file"),
        (["decode", "coded", "in"], "in/a.png holds something else"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(images, capsys, words, message):
    main(["encode", "b", "in", "coded"])
    before = {name: Path(name).read_bytes() for name in files_in(".")}
    assert main([words[0], "b", *words[1:]]) == 2
    assert message in capsys.readouterr().err
    assert before == {name: Path(name).read_bytes() for name in files_in(".")}


def test_a_bad_file_is_named_and_the_others_are_done(images, capsys):
    Path("in/0.png").write_text("no image")
    assert main(["encode", "b", "in", "coded"]) == 2
    said = capsys.readouterr().err
    assert "in/0.png" in said and "1 of 4 files were not written" in said
    Path("coded/a.bin").write_bytes(Path("coded/a.bin").read_bytes()[:-1])
    Path("coded/0.bin").symlink_to("gone")
    assert main(["decode", "b", "coded", "out"]) == 2
    assert "cannot decode coded/a.bin: it is cut" in capsys.readouterr().err
    assert files_in("out") == ["b.v2.png", "deep/a.png"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """A bundle whose `export` had its trial, a clip, and the clip's coded file."""
    folder = tmp_path_factory.mktemp("video")
    torch.manual_seed(0)
    model, x = Small().eval(), photo(128, 128)[None] / 255
    rescale_activations(model, lambda: model([x, x.roll(2, 3)]))
    for decoder in (model.img_decoder, model.res_decoder, model.motion_decoder):
        decoder[-1].weight.data *= 0.1
    torch.save(model.state_dict(), folder / "w.pth")
    task = {"intra_period": 3, "matrix": "bt601"}
    export(folder / "w.pth", folder / "v", model="small_ssf.Small", task=task)
    write(folder / CLIP, moving(4, 80, 96))
    assert main(["encode", *(str(folder / name) for name in ("v", CLIP, "a.bin")), *SMALL]) == 0
    return folder


@pytest.fixture
def clip(video):
    shutil.copytree(video, ".", dirs_exist_ok=True)


@pytest.mark.slow
def test_another_clips_file_is_refused_at_its_first_frame(clip, monkeypatch, capsys):
    assert main(["encode", "v", CLIP, "a.bin", *SMALL]) == 0
    write(Path(f"b{CLIP}"), moving(4, 80, 96)[::-1])
    seen = []

    def counted(frames, **_):
        for frame in frames:
            seen.append(frame)
            yield frame

    monkeypatch.setattr(files, "progress", counted)
    for words in (["encode", "v", f"b{CLIP}", "a.bin"], ["decode", "v", "a.bin", CLIP]):
        seen.clear()
        assert main([*words, *SMALL]) == 2 and len(seen) == 1
        assert "holds something else" in capsys.readouterr().err


@pytest.mark.slow
def test_a_clip_decodes_to_the_frames_that_evaluate_scores(clip):
    assert main(["decode", "v", "a.bin", "out.yuv", *SMALL]) == 0
    keeping = ["--keep", "kept", "--coder", "portable"]
    assert main(["evaluate", "v", "--data", CLIP, "--out", "r.json", *keeping, *SMALL]) == 0
    result = json.loads(Path("r.json").read_text())
    (row,), folder = result["images"], Path("kept", result["points"][0]["kept"])
    assert [frame["intra"] for frame in row["frames"]] == [True, False, False, True]
    assert result["protocol"]["video"]["matrix"] == "bt601"
    luma = [np.fromfile(f, "u1").reshape(4, -1)[:, : 96 * 80] for f in (CLIP, "out.yuv")]
    errors = np.square(luma[0].astype(float) - luma[1]).mean(1)
    assert 10 * np.log10(255**2 / errors) == pytest.approx([f["psnr-y"] for f in row["frames"]])
    assert (folder / CLIP).with_suffix(".bin").read_bytes() == Path("a.bin").read_bytes()
    line = re.search(rb"YUV4MPEG2 W96 H80 F[0-9:]+ Ip C420", Path("a.bin").read_bytes())[0]
    assert 0 < Path("a.bin").stat().st_size - row["bytes"] - len(line) < 50


@pytest.mark.slow
@pytest.mark.parametrize(("chroma", "depth"), [("420", 8), ("422", 10), ("444", 8)])
def test_ffmpeg_reads_a_decoded_y4m_as_the_source_and_finds_the_yuvs_samples(clip, chroma, depth):
    layout = chroma + "p10" * (depth > 8)
    write("in/b.Y4M", moving(3, 50, 70, chroma, depth), f"W70 H50 F30000:1001 C{layout}")
    assert main(["encode", "v", "in", "coded", "--frames", "2", "--matrix", "709", *SMALL]) == 0
    for out in ("out", "out", "out.yuv"):
        assert main(["decode", "v", "coded" if out == "out" else "coded/b.bin", out, *SMALL]) == 0
    with av.open("in/b.Y4M") as source, av.open("out/b.y4m") as decoded:
        ours, theirs = decoded.streams.video[0], source.streams.video[0]
        assert (ours.width, ours.height, ours.format.name) == (70, 50, theirs.format.name)
        assert ours.base_rate == theirs.base_rate
        frames = [bytes(packet) for packet in decoded.demux() if packet.size]
    assert len(frames) == 2 and b"".join(frames) == Path("out.yuv").read_bytes()


@pytest.mark.slow
def test_encode_believes_a_stated_range_and_decode_states_it_again(clip):
    write("stated.y4m", moving(1), "W80 H64 F25:1 XCOLORRANGE=LIMITED")
    write("silent.y4m", moving(1), "W80 H64 F25:1")

    def coded(name, *flags):
        assert main(["encode", "v", f"{name}.y4m", "b.bin", "--force", *flags, *SMALL]) == 0
        return Path("b.bin").read_bytes()

    def frames(name, *flags):
        return list(clip_file.read(io.BytesIO(coded(name, *flags)))[1])

    assert frames("stated", "--colour-range", "full") == frames("silent") != frames("stated")
    assert frames("silent", "--colour-range", "limited") == frames("stated")
    coded("silent", "--colour-range", "limited")
    assert main(["decode", "v", "b.bin", "out.y4m", *SMALL]) == 0
    with av.open("out.y4m") as decoded:
        assert decoded.streams.video[0].color_range == av.video.reformatter.ColorRange.MPEG


@pytest.mark.slow
@pytest.mark.parametrize(
    "tags",
    [
        "It A16:11 C420mpeg2 XCOLORRANGE=FULL",
        "Ib A128:117 C420paldv XYSCSS=420PALDV XCOLORRANGE=LIMITED XNOTE=as_long_as_ffmpeg_takes",
    ],
)
def test_a_clip_comes_back_with_its_tags_in_a_header_that_ffmpeg_reads(clip, tags):
    write("in.y4m", moving(1), f"W80 H64 F25:1 {tags}")
    assert main(["encode", "v", "in.y4m", "b.bin", *SMALL]) == 0
    assert main(["decode", "v", "b.bin", "out.y4m", *SMALL]) == 0
    header = Path("out.y4m").read_bytes().partition(b"\n")[0].decode()
    assert header.partition(" XSOFTWARE")[0] == f"YUV4MPEG2 W80 H64 F25:1 {tags}"
    with av.open("in.y4m") as source, av.open("out.y4m") as decoded:
        ours, theirs = decoded.streams.video[0], source.streams.video[0]
        assert ours.sample_aspect_ratio == theirs.sample_aspect_ratio != 1
    assert Path("b.bin").read_bytes()[0] == Path("a.bin").read_bytes()[0] == 20


def test_a_clip_whose_frames_each_say_how_they_are_interlaced_is_refused(clip, capsys):
    write("in.y4m", moving(1), "W80 H64 F25:1 Im")
    assert main(["encode", "v", "in.y4m", "b.bin", *SMALL]) == 2
    assert "Deinterlace it" in capsys.readouterr().err


@pytest.mark.slow
def test_both_kept_files_of_an_rgb_clip_say_full(clip):
    Path("rgb/one").mkdir(parents=True)
    for number in (1, 2):
        save(photo(64, 64, top=number), f"rgb/one/im{number}.png")
    assert main(["evaluate", "v", "--data", "rgb", "--out", "r.json", "--keep", "k", *SMALL]) == 0
    assert main(["decode", "v", str(next(Path("k").rglob("*.bin"))), "out.y4m", *SMALL]) == 0
    for path in (Path("out.y4m"), next(Path("k").rglob("*.y4m"))):
        assert b" XCOLORRANGE=FULL" in path.read_bytes().partition(b"\n")[0]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["a.mkv", "frames", "gray.y4m"])
def test_any_kind_of_clip_decodes_to_the_very_file_that_was_scored(clip, source):
    coded("a.mkv", moving(2), colorspace=9)
    own = ["--matrix", "auto", *SMALL]
    Path("frames").mkdir()
    write("gray.y4m", [frame[:1] for frame in moving(2, depth=10)], "W80 H64 F25:1 Cmono10")
    for n in (1, 2):
        save(photo(64, 80, top=100 + n), f"frames/{n}.png")
    assert main(["encode", "v", source, "b.bin", *own]) == 0
    assert main(["decode", "v", "b.bin", "out.y4m", *SMALL]) == 0
    assert main(["evaluate", "v", "--data", source, "--out", "r.json", "--keep", "k", *own]) == 0
    assert Path("out.y4m").read_bytes() == next(Path("k").rglob("*.y4m")).read_bytes()
    with av.open("out.y4m") as file:
        layout = {"a.mkv": "yuv420p", "frames": "yuv444p10le", "gray.y4m": "gray10le"}[source]
        assert [frame.format.name for frame in file.decode()] == [layout] * 2
    assert (b"XMATRIX=BT2020" in Path("out.y4m").read_bytes()[:128]) == (source == "a.mkv")


def test_a_coded_clip_has_the_documented_layout():
    form, file = ClipFormat(96, 80, "420", 10, Fraction(30000, 1001)), io.BytesIO()
    given = clip_file.Header(form, "bt601", "full", None, Schedule(7, 8, 33, 32))
    with clip_file.writing(file, given) as add:
        add(b"one"), add(b"2" * 200)
    line = b"YUV4MPEG2 W96 H80 F30000:1001 Ip C420p10"
    fields = [96, 80, "420", 10, [30000, 1001], "bt601", "full", None, line, [7, 8, 33, 32]]
    header = msgpack.packb(fields)
    body = bytes([len(header)]) + header + b"\x03one\xc8\x01" + b"2" * 200
    assert file.getvalue() == b"\x14" + zlib.crc32(b"\x14" + body).to_bytes(4, "big") + body
    found, packets = clip_file.read(file)
    assert found == given and [group[:3] for _, group in packets] == [(0, 1, True), (1, 6, False)]


def test_every_cut_and_every_altered_byte_of_a_clip_is_refused(video):
    data = (video / "a.bin").read_bytes()
    flips = (data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :] for n in range(len(data)))
    for damaged in [*flips, *(data[:n] for n in range(len(data))), data + b"\0"]:
        with pytest.raises(InputError, match="cut or altered"):
            clip_file.read(io.BytesIO(damaged))


def rewritten(change=lambda packets: packets, **fields):
    with open("a.bin", "rb") as file:
        header, packets = clip_file.read(file)
        packets = change([packet for packet, _ in packets])
    with open("a.bin", "wb") as file, clip_file.writing(file, replace(header, **fields)) as add:
        for packet in packets:
            add(packet)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change": lambda packets: packets[1:]}, "header is not valid"),
        ({"change": lambda packets: [*packets[1:], packets[0]]}, "cannot decode"),
        ({"change": lambda packets: [*packets[:-1], b"junk"]}, "cut or altered"),
        ({"schedule": Schedule(10**12, 10**6, 1)}, "header is not valid"),
        ({"schedule": Schedule(25, 8)}, "does not fit the clip's"),
        ({"schedule": Schedule(4, 0)}, "header is not valid"),
        ({"change": lambda packets: []}, "header is not valid"),
        ({"matrix": "bt1"}, "header is not valid"),
        ({"colour_range": "auto"}, "header is not valid"),
        ({"form": ClipFormat(96, 80, "420", 8, tags=("C444",))}, "header is not valid"),
        ({"padding": (1, 0, 0)}, "padded in another way"),
    ],
)
def test_a_clip_with_a_valid_checksum_that_encode_did_not_write_gives_no_file(
    clip, capsys, changes, message
):
    rewritten(**changes)
    assert main(["decode", "v", "a.bin", "out.y4m", *SMALL]) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("*out*"))


@pytest.mark.slow
def test_a_wrong_bundle_medium_or_name_for_a_clip_is_named(clip, images, capsys, monkeypatch):
    monkeypatch.setitem(MODELS, "small", Small)
    torch.save(Small().state_dict(), "other.pth")
    export("small:other.pth", "other")
    main(["encode", "b", "in/a.png", "image.bin"])
    for words, message in (
        (["decode", "other", "a.bin", "out.y4m"], "made by another model"),
        (["decode", "b", "a.bin", "out.y4m"], "it holds video"),
        (["decode", "other", "image.bin", "out.png"], "it holds an image"),
        (["encode", "b", CLIP, "out.bin"], "this bundle codes images"),
        (["encode", "other", "in/a.png", "out.bin"], "this bundle codes video"),
        (["decode", "v", "a.bin", "out.png", *SMALL], "End its name in .y4m or .yuv"),
        (["decode", "v", "a.bin", "out_96x80_10bit.yuv", *SMALL], "Put 96x80_420_8bit in its name"),
        (["decode", "v", "a.bin", CLIP, *SMALL], "add --force"),
    ):
        assert main(words) == 2
        assert message in capsys.readouterr().err and not list(Path().glob("*out*"))
