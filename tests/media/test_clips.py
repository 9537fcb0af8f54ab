from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from clips import moving, write
from compressai.utils.video.eval_model import __main__ as theirs
from PIL import Image

from compressai_runner.data.frames import Runs
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.formats import ClipFormat, form_in_name
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.numbered import numbered_clips
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.support.errors import InputError


@pytest.mark.parametrize(
    ("name", "form", "assumed"),
    [
        ("Beauty_1920x1080_120fps_420_8bit_YUV", (1920, 1080, "420", 8, 120), 0),
        ("ShakeNDry_3840x2160_120fps_420_10bit_YUV", (3840, 2160, "420", 10, 120), 0),
        ("C_RaceHorses_2frames_832x480_30Hz_8bit_P420", (832, 480, "420", 8, 30), 0),
        ("BasketballDrill_832x480_50", (832, 480, "420", 8, 50), 2),
        ("Kimono1_1920X1080_24_10BIT_444", (1920, 1080, "444", 10, 24), 0),
        ("a_640x420_yuv422p10le_29.97fps", (640, 420, "422", 10, Fraction(30000, 1001)), 0),
        ("a_64x48_420_I420_10LE", (64, 48, "420", 10, None), 0),
        ("a_64x48_10_bit", (64, 48, "420", 10, None), 1),
        ("a_176x144_8b444", (176, 144, "444", 8, None), 0),
        ("Bus_1920x1080_60p_10b422", (1920, 1080, "422", 10, 60), 0),
        ("a_832x480_60p_yuv420_8b", (832, 480, "420", 8, 60), 0),
        ("a_832x480_480p_420p_8b", (832, 480, "420", 8, None), 0),
        ("b_1080p_24", (1920, 1080, "420", 8, 24), 2),
        ("park_joy_444_720p50", (1280, 720, "444", 8, 50), 1),
        ("b_2160p_10bit", (3840, 2160, "420", 10, None), 1),
        ("from_1080p_rgb_80x64_420", (80, 64, "420", 8, None), 1),
        ("foreman_cif", (352, 288, "420", 8, None), 2),
    ],
)
def test_the_usual_names_give_a_clips_form_and_say_what_is_assumed(name, form, assumed):
    found, notes = form_in_name(name)
    assert found == ClipFormat(*form) and len(notes) == assumed


@pytest.mark.parametrize(
    ("name", "depth", "message"),
    [
        ("a.yuv", 8, "no size. Name it like"),
        ("a_80x64_rgb.yuv", 8, "says RGB"),
        ("a_80x64_GBRP_444.yuv", 8, "says RGB"),
        ("a_80x64_from_160x128.yuv", 8, "more than one size"),
        ("a_80x64_8bit_yuv420p10le.yuv", 8, "more than one bit depth"),
        ("a_80x64_420_444.yuv", 8, "more than one chroma"),
        ("a_80x64_nv12.yuv", 8, "Convert it to planar"),
        ("a_80x64_16bit.yuv", 10, "8, 10 or 12"),
        ("a_80x60.yuv", 8, "960 bytes beyond 2 frames of 80x60.*Correct"),
        ("a_80x64.yuv", 10, "look like 10 bit"),
        ("a_80x64_10bit.yuv", 8, "samples over 1023"),
        ("a_80x64.y4m", 8, "no valid YUV4MPEG2 header"),
    ],
)
def test_a_file_that_might_be_misread_is_refused_with_the_cure(name, depth, message):
    with pytest.raises(InputError, match=message):
        open_clip(write(name, moving(2, depth=depth)), name)


@pytest.mark.parametrize(("chroma", "depth"), [("420", 8), ("420", 10), ("422", 10), ("444", 8)])
def test_raw_and_y4m_files_give_the_frames_that_ffmpeg_reads(chroma, depth):
    frames, tag = moving(3, 33, 47, chroma, depth), chroma + "p10" * (depth > 8)
    raw = open_clip(write(f"a_47x33_25fps_{chroma}_{depth}bit.YUV", frames), "a")
    y4m = open_clip(write("a.y4m", frames, f"W47 H33 F25:1 Ip C{tag}", b"FRAME Ip\n"), "a")
    assert (raw.digest, raw.form, raw.length) == (y4m.digest, y4m.form, 3)
    write("b.y4m", frames, f"W47 H33 F25:1 Ip C{tag}")
    with av.open("b.y4m") as file:
        for frame, *ours in zip(file.decode(), raw.frames(), y4m.frames(), strict=True):
            for n, plane in enumerate(frame.planes):
                rows = np.frombuffer(plane, raw.form.dtype).reshape(plane.height, -1)
                assert all(np.array_equal(each[n], rows[:, : plane.width]) for each in ours)
    assert torch.equal(next(y4m.frames(2))[2], list(raw.frames())[2][2])


@pytest.mark.parametrize("word", ["LIMITED", "FULL"])
def test_a_clip_that_states_its_range_has_the_colours_that_ffmpeg_reads_from_it(word):
    path = write("a.y4m", moving(1, chroma="444"), f"W80 H64 F25:1 C444 XCOLORRANGE={word}")
    with av.open(path) as file:
        frame = next(file.decode())
        expected = frame.to_ndarray(
            format="rgb24", src_colorspace="ITU709", src_color_range=frame.color_range
        )
    found = CLIPS.show(open_clip(path, "a")).pixels.permute(1, 2, 0).numpy()
    assert np.abs(found.astype(int) - expected).max() <= (1 if word == "LIMITED" else 2)


def test_a_cut_or_changed_clip_is_refused():
    clip = open_clip(write("a.y4m", moving(2), "W80 H64"), "a")
    clip.path.write_bytes(clip.path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut or damaged"):
        open_clip(clip.path, "a")
    with pytest.raises(InputError, match=r"Call it \.y4m"):
        open_clip(write("a_80x64.yuv", moving(2), "W80 H64"), "a")
    with pytest.raises(InputError, match="has changed"):
        next(clip.frames())


@pytest.mark.parametrize("depth", [8, 10])
def test_the_full_range_conversion_is_compressais_in_both_directions(depth):
    (frame,), colour = (
        moving(1, depth=depth),
        Colour(ClipFormat(80, 64, "420", depth), "bt709", False),
    )
    rgb = theirs.convert_yuv420_to_rgb(frame, "cpu", 2**depth - 1)
    planes = tuple(torch.from_numpy(plane.astype(np.int16)) for plane in frame)
    torch.testing.assert_close(colour.to_rgb(planes), rgb[0])
    for ours, plane in zip(
        colour.to_planes(rgb[0]), theirs.convert_rgb_to_yuv420(rgb), strict=True
    ):
        assert (ours - plane[0, 0] * (2**depth - 1)).abs().max() < 0.501


@pytest.mark.parametrize(("matrix", "name"), [("bt601", "ITU601"), ("bt709", "ITU709")])
def test_limited_range_gives_the_colours_that_ffmpeg_does(matrix, name):
    (frame,) = moving(1, chroma="444")
    expected = av.VideoFrame.from_ndarray(np.stack(frame), "yuv444p").to_ndarray(
        format="rgb24", src_colorspace=name, src_color_range="MPEG"
    )
    colour = Colour(ClipFormat(80, 64, "444", 8), matrix, True)
    planes = tuple(torch.from_numpy(plane.astype(np.int16)) for plane in frame)
    rgb = colour.to_rgb(planes)
    assert np.abs(colour.rounded(rgb).permute(1, 2, 0).numpy() - expected).max() <= 1
    assert all(map(torch.equal, colour.to_planes(rgb), planes))


def numbered(pattern, count, first=0):
    """Red is the frame's number. Green and blue say where a pixel is."""
    for n in range(1, count + 1):
        pixels = np.stack([np.full((20, 24), first + n), *np.mgrid[:20, :24]], -1)
        Path(pattern.format(n)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(pattern.format(n))


def levels(batch):
    return (batch * 255).round().int()


def test_a_run_is_consecutive_frames_of_one_clip_under_one_crop_and_flip():
    numbered("f/take2/a_frame{}.png", 11)
    numbered("f/take2/b_frame{}.png", 3, first=50)
    spec = {"path": "f", "frames": 3, "crop": 8, "batch_size": 10, "workers": 0}
    batch = levels(next(build_loader("train", spec).batches(seed=0)))
    assert batch.shape == (10, 3, 3, 8, 8)
    runs = sorted(batch[:, :, 0, 0, 0].tolist())
    assert runs == [[n, n + 1, n + 2] for n in (*range(1, 10), 51)]
    assert (batch[:, :, 1:] == batch[:, :1, 1:]).all()
    assert {int(run[0, 2, 0, 1] - run[0, 2, 0, 0]) for run in batch} == {1, -1}
    cached = build_loader("train", spec | {"batch_size": 2, "cache": True})
    cached.prepare(torch.device("cpu"), None)
    assert len(cached.source.files.cache.entries) == 14
    assert torch.equal(levels(next(cached.batches(seed=0, start=5))), batch[5:7])


@pytest.mark.parametrize(
    ("numbers", "runs"),
    [
        ([1, 2, 4, 5, 6, 9], [[1, 2], [4, 5], [5, 6]]),
        ([0, 5, 10, 20], [[0, 5], [5, 10]]),
        ([0, 33, 67, 133], [[0, 33], [33, 67]]),
    ],
)
def test_no_run_spans_a_missing_frame(numbers, runs):
    found = Runs(numbered_clips([f"{n}.png" for n in numbers]), 2, 1)
    assert [found.names[a:b] for a, b in found.spans] == [[f"{n}.png" for n in r] for r in runs]


def test_vimeos_lists_choose_the_clips_and_validation_sees_no_frame_twice():
    for n, part in enumerate(("train", "test")):
        numbered(f"v/sequences/00001/000{n}/im{{}}.png", 7, first=10 * n)
        Path(f"v/sep_{part}list.txt").write_text(f"00001/000{n}\r\n")
    spec = {"path": "v", "frames": 7, "crop": 8, "batch_size": 1, "workers": 0}
    run = levels(next(build_loader("train", spec).batches(seed=0)))
    assert run[0, :, 0, 0, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    valid = build_loader("valid", {"path": "v", "frames": 3})
    assert [levels(b)[0, :, 0, 0, 0].tolist() for b in valid] == [[11, 12, 13], [14, 15, 16]]
    run = levels(next(build_loader("train", spec | {"frames": 129}).batches(seed=0)))
    assert run[0, :, 0, 0, 0].tolist() == np.pad(range(1, 8), (0, 122), "reflect").tolist()
    (run,) = build_loader("valid", {"path": "v", "frames": 9})
    assert levels(run)[0, :, 0, 0, 0].tolist() == [11, 12, 13, 14, 15, 16, 17, 16, 15]
    with pytest.raises(InputError, match="no clip has two frames"):
        build_loader("train", spec | {"path": "v/sequences/00001/0000/im1.png"})
