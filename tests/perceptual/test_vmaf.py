import gc
import tempfile

import av.filter
import numpy as np
import psutil
import pytest
import torch
from clips import moving

from compressai_runner import InputError
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.perceptual.vmaf import MIN_SIDE, Vmaf, describe, size_problem

# From vmaf-torch 1.1.0, which shares no code with libvmaf, on the luma of `pairs(144, 176)`.
EXPECTED = [84.09, 68.36, 45.89]


def pairs(height, width, chroma="420", depth=8):
    """Frames of a moving photo, each with a copy that is blurred more than the last one's."""
    for n, frame in enumerate(moving(3, height, width, chroma)):
        y, u, v = (plane.astype(np.int16) for plane in frame)
        blurred = (y + np.roll(y, n + 1, axis=1) + np.roll(y, -n - 1, axis=1)) // 3
        yield [
            tuple(torch.from_numpy(plane << (depth - 8)) for plane in (luma, u, v))
            for luma in (y, blurred)
        ]


def scores(height, width, chroma="420", depth=8):
    with Vmaf(ClipFormat(width, height, chroma, depth)) as vmaf:
        for original, decoded in pairs(height, width, chroma, depth):
            vmaf.add(original, decoded)
        return vmaf.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("chroma", "depth"), [("420", 8), ("422", 10), ("444", 8), ("444", 10)])
def test_each_frame_scores_as_in_another_implementation_and_nothing_is_printed(
    chroma, depth, capfd
):
    assert scores(144, 176, chroma, depth) == pytest.approx(EXPECTED, abs=0.1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("height", "width"), [(16, 64), (64, MIN_SIDE - 1), (64, 72), (64, 81), (64, 131)]
)
def test_sizes_that_libvmaf_gets_wrong_have_no_score_and_a_reason(height, width):
    assert scores(height, width) == [None] * 3
    assert "no VMAF" in size_problem(width, height)


def test_odd_sides_and_the_usual_widths_have_a_score():
    found = scores(MIN_SIDE, 87)
    assert found == scores(MIN_SIDE, 87, "444") and all(0 < score < 100 for score in found)
    for width in (128, 176, 256, 320, 352, 416, 448, 832, 1366, 1920):
        assert size_problem(width, 144) is None


@pytest.mark.slow
def test_any_temporary_folder_works_and_is_left_empty_also_after_a_failure(tmp_path, monkeypatch):
    folder = tmp_path / "a b:c'd,[e]=\\é;%s"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert len(scores(64, 64)) == 3
    with pytest.raises(KeyError), Vmaf(ClipFormat(64, 64, "420", 8)) as vmaf:
        vmaf.add(*next(pairs(64, 64)))
        raise KeyError
    gc.collect()
    assert not list(folder.iterdir())


def test_a_clip_may_have_one_frame_or_none_and_is_finished_once():
    form = ClipFormat(64, 64, "420", 8)
    assert Vmaf(form).finish() == []
    vmaf = Vmaf(form)
    vmaf.add(*next(pairs(64, 64)))
    assert vmaf.finish() == scores(64, 64)[:1]
    with pytest.raises(ValueError, match="finished"):
        vmaf.finish()


def test_frames_are_not_kept():
    pair, sizes = next(pairs(256, 256, "444", 10)), []
    with Vmaf(ClipFormat(256, 256, "444", 10)) as vmaf:
        for _ in range(80):  # 60 MB
            vmaf.add(*pair)
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[5] < 10e6


def test_the_result_names_the_model_and_a_pyav_without_libvmaf_is_refused(monkeypatch):
    assert describe()["weights"] == "vmaf_v0.6.1"
    monkeypatch.setattr(av.filter, "filters_available", set())
    with pytest.raises(InputError, match=r"needs libvmaf.*Run: .*pip install"):
        Vmaf(ClipFormat(64, 64, "420", 8))
