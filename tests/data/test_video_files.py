"""Loaders with `frames`, on video files."""

import itertools
import weakref
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from clips import coded, moving, write
from PIL import Image

from compressai_runner import InputError, RunError
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.clips import containers
from compressai_runner.media.clips.medium import ClipMedium

SPEC = {"path": "v", "frames": 3, "crop": 32, "batch_size": 4, "workers": 0}
OPEN_GOP = {"options": {"x264-params": "keyint=6:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", str(Path("cache").resolve()))


def drawn(count=6, start=0, **changes):
    stream = build_loader("train", SPEC | changes)
    stream.prepare(torch.device("cpu"), None)
    return torch.cat(list(itertools.islice(stream.batches(3, start), count)))


@pytest.mark.parametrize(
    ("matrix", "span", "name"), [(1, 1, "ITU709"), (6, 1, "ITU601"), (1, 2, "ITU709")]
)
def test_frames_have_the_colours_that_ffmpeg_reads_by_the_files_own_tags(matrix, span, name):
    frames = moving(4, chroma="444")
    path = coded("v/a.mkv", frames, layout="yuv444p", colorspace=matrix, color_range=span)
    with av.open(path) as file:
        keys = {"format": "rgb24", "src_colorspace": name, "src_color_range": span}
        expected = np.stack([frame.to_ndarray(**keys) for frame in file.decode()])
    runs = torch.cat(list(build_loader("valid", {"path": str(path), "frames": 2})))
    assert np.abs(runs.flatten(0, 1).permute(0, 2, 3, 1).numpy() * 255 - expected).max() < 2.5


def test_samples_are_the_same_with_the_cache_without_it_and_from_any_place():
    coded("v/a.mp4", moving(20), "libx264", **OPEN_GOP)
    coded("v/more/b.h264", moving(9, top=200), "libx264", **OPEN_GOP)
    write("v/c_80x64_420_10bit.yuv", moving(2, depth=10))
    write("v/d.y4m", moving(5, top=300), "W80 H64")
    plain = drawn(8, cache=False)
    assert len(build_loader("train", SPEC).source) == 18 + 7 + 1 + 3
    assert not list(Path("cache").rglob("*.pixels"))
    assert torch.equal(drawn(8, workers=2), plain)
    assert torch.equal(drawn(2, start=11), plain[11:19])
    (file,) = Path("cache").rglob("*.pixels")
    file.write_bytes(bytes(size := file.stat().st_size))
    assert size == 36 * 3 * 64 * 80 and torch.equal(drawn(8), plain)


def test_a_second_run_reads_again_only_the_file_that_has_changed(monkeypatch):
    coded("v/a.mkv", moving(5)), coded("v/b.mkv", moving(5, top=200))
    first, read, planes = drawn(), [], containers._planes
    monkeypatch.setattr(containers, "_planes", lambda *a: read.append(1) or planes(*a))
    assert torch.equal(drawn(), first) and len(read) == 3  # the loader's trial of one sample
    coded("v/b.mkv", moving(5, top=300))
    assert not torch.equal(drawn(), first) and len(read) == 3 + 3 + 2 * 5


def test_a_long_run_of_crops_holds_only_a_few_whole_frames(monkeypatch):
    coded("v/a.mkv", moving(20))
    pixels, held, most = ClipMedium.pixels, [], []

    def watched(*arguments):
        for frame in pixels(*arguments):
            held.append(weakref.ref(frame.untyped_storage()))
            most.append(sum(each() is not None for each in held))
            yield frame

    monkeypatch.setattr(ClipMedium, "pixels", watched)
    (run,) = drawn(1, frames=129, cache=False, batch_size=1, augment=[])
    assert torch.equal(run, run[np.pad(range(20), (0, 109), "reflect")])
    assert len(most) == 2 * 20 and max(most) <= 4


def test_training_names_the_files_that_it_leaves_out_and_validation_refuses_them():
    whole = coded("v/a.mp4", moving(8), "libx264").read_bytes()
    Path("v/cut.mp4").write_bytes(whole[:-100])
    coded("v/small.mkv", moving(4, 16, 16))
    Image.new("RGB", (80, 64)).save("v/a.jpg")
    stream = build_loader("train", SPEC)
    notes = "\n".join(stream.notes)
    assert len(stream.source) == 6 and "v/cut.mp4: it is cut" in notes and "v/a.jpg" in notes
    assert "v/small.mkv is 16x16" in notes
    for kind, path in (("valid", "v"), ("train", "v/cut.mp4")):
        with pytest.raises(InputError, match=r"cut\.mp4: it is cut"):
            build_loader(kind, SPEC | {"path": path})


def test_a_run_stops_if_its_clip_goes_or_changes():
    coded("v/a.mkv", moving(5))
    stream = build_loader("train", SPEC)
    for spoil in (lambda: coded("v/a.mkv", moving(6)), Path("v/a.mkv").unlink):
        spoil()
        with pytest.raises(RunError, match=r"v/a\.mkv.* Put it back"):
            next(stream.batches(0))
