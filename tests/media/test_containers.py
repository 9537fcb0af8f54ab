"""Compressed video, as it is read through PyAV."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from clips import coded, moving, write

from compressai_runner import InputError
from compressai_runner.media.clips.medium import CLIPS

B_FRAMES = {"options": {"x264-params": "keyint=6:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}}


def opened(path):
    return CLIPS.open(Path(path), "a")


def arrays(clip, *places):
    return [[plane.numpy() for plane in frame] for frame in clip.frames(*places)]


@pytest.mark.parametrize(
    ("layout", "chroma", "depth"),
    [("yuv420p", "420", 8), ("yuv422p10le", "422", 10), ("yuv444p12le", "444", 12)],
)
def test_a_lossless_file_is_the_same_clip_as_its_raw_frames(layout, chroma, depth):
    frames = moving(3, 34, 46, chroma, depth)
    clip = opened(coded("12:30.mkv", frames, layout=layout, colorspace=9, color_range=2))
    np.testing.assert_equal(arrays(clip), [[*frame] for frame in frames])
    assert clip.digest == opened(write(f"a_46x34_25fps_{layout}.yuv", frames)).digest
    assert (clip.form.stated_matrix, clip.form.stated_range) == ("bt2020", "full")
    assert not clip.conversions


def test_rgb_and_gray_files_give_their_own_pixels():
    frames = moving(2, chroma="444")
    clip = opened(coded("a.nut", frames, "rawvideo", "gbrp"))
    for pixels, (green, blue, red) in zip(CLIPS.pixels(clip), frames, strict=True):
        assert np.array_equal(pixels, [red, green, blue])
    clip = opened(coded("b.mkv", [frame[:1] for frame in frames], layout="gray"))
    assert np.array_equal(next(CLIPS.pixels(clip)), [frames[0][0]] * 3) and not clip.conversions


def test_a_file_without_tags_is_limited_and_its_matrix_follows_its_size():
    wide = [[np.tile(plane, (1, 16)) for plane in frame] for frame in moving(1)]
    for frames, matrix in ((moving(1), "bt601"), (wide, "bt709")):
        clip = opened(coded("a.mp4", frames, "libx264"))
        assert (clip.form.stated_matrix, clip.form.stated_range) == (matrix, "limited")
        assert "states no colour matrix" in clip.conversions[0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
def test_frames_come_in_the_order_shown_from_any_start(name):
    frames = moving(15)
    clip = opened(coded(name, frames, "libx264", **B_FRAMES))
    whole, lumas = arrays(clip), np.stack([frame[0] for frame in frames]).astype(int)
    assert [np.abs(lumas - y).sum((1, 2)).argmin() for y, *_ in whole] == [*range(15)]
    assert clip.form.rate == 25
    for start in range(15):
        np.testing.assert_equal(arrays(clip, start, start + 3), whole[start : start + 3])


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)]
)
def test_a_phones_clip_is_turned_upright(degrees, mirrored):
    def turned(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    frames, lossless = moving(1), {"options": {"qp": "0"}}
    clip = opened(coded("a.mp4", frames, "libx264", prepare=turned, **lossless))
    expected = [np.rot90(plane, degrees // 90)[:, :: -1 if mirrored else 1] for plane in frames[0]]
    np.testing.assert_equal(arrays(clip), [expected])
    assert (clip.height, clip.width) == expected[0].shape


def test_a_varying_rate_keeps_each_frame_once_at_the_mean_rate():
    clip = opened(coded("a.mkv", moving(5), times=[0, 1, 2, 7, 12], colorspace=1))
    assert (clip.length, clip.form.rate) == (5, Fraction(4 * 25, 12))
    assert "rate varies" in clip.conversions[0]


def test_the_video_is_found_beside_a_longer_sound():
    def with_sound(stream):
        sound = stream.container.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        silence.sample_rate = 8000
        stream.container.mux([*sound.encode(silence), *sound.encode()])

    for name in ("a.mkv", "a.mp4"):
        assert opened(coded(name, moving(3), "libx264", prepare=with_sound)).length == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
def test_a_cut_or_damaged_file_is_refused_by_name(name):
    whole = coded(name, moving(30), "libx264", options={"qp": "10"}).read_bytes()
    half, noise = len(whole) * 2 // 3, np.random.default_rng(0).bytes(1500)
    for data in (whole[:half], whole[:half] + noise + whole[half + 1500 :], b"", b"no video"):
        Path(name).write_bytes(data)
        with pytest.raises(InputError, match=rf"^{name}: it is cut"):
            opened(name)


def test_a_clip_that_changes_its_size_is_refused_by_name():
    parts = [coded("a.h264", moving(3, width=w), "libx264").read_bytes() for w in (80, 96)]
    Path("a.h264").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match=r"a\.h264: it changes from 80x64 .* 96x64 .* frame 4"):
        opened("a.h264")


def test_a_playlist_under_a_clips_name_is_not_followed():
    coded("other.mkv", moving(2))
    Path("a.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(InputError, match=r"a\.mp4"):
        opened("a.mp4")
