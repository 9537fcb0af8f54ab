"""Files that go missing, or are damaged, after a loader has checked them."""

import itertools
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical
from PIL import Image

from compressai_runner import RunError
from compressai_runner.data import file_source
from compressai_runner.data.loaders import build_loader
from compressai_runner.training.resumable_loader import make_resumable

SPEC = {"path": "p", "crop": 16, "batch_size": 4, "cache": False, "workers": 0}


def images(count):
    Path("p").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (count, 20, 20, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"p/{number:03d}.png")
    return sorted(Path("p").iterdir())


def reader(**changes):
    stream = build_loader("train", SPEC | changes)
    stream.prepare(torch.device("cpu"), None)
    return make_resumable("train", stream, 0, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"workers": 2}, {"frames": 2}])
@pytest.mark.parametrize("lose", [os.remove, lambda file: os.truncate(file, 200)])
def test_a_run_that_loses_its_images_stops_before_any_substitute(lose, changes, capfd):
    files = images(24)
    shutil.copytree("p", "kept")
    expected = list(itertools.islice(reader(**changes | {"workers": 0}).endless(), 20))
    data = reader(**changes)
    batches = data.endless()
    drawn = list(itertools.islice(batches, 3))
    for worker in multiprocessing.active_children():  # as if all were lost in one instant
        os.kill(worker.pid, signal.SIGSTOP)
    for file in files[1:]:
        lose(file)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGCONT)
    with pytest.raises(RunError, match=r"^23 of the 24 training images in p .* Put them back"):
        drawn += itertools.islice(batches, 20)
    assert "skipping" not in capfd.readouterr().err
    shutil.copytree("kept", "p", dirs_exist_ok=True)
    (resumed := reader(**changes)).load_state_dict(data.state_dict())
    drawn += itertools.islice(resumed.endless(), 20 - len(drawn))
    assert_identical(drawn, expected)


def test_a_large_set_goes_on_without_a_few_files_but_not_without_a_tenth(capsys, monkeypatch):
    monkeypatch.setattr(file_source, "_FILES_TO_SURVEY", 150)
    files, batches = images(200), reader().endless()
    for file in files[:2]:
        file.unlink()
    assert len(list(itertools.islice(batches, 100))) == 100
    assert capsys.readouterr().err.count("skipping a training image") == 2
    for file in files[-20:]:
        file.unlink()
    with pytest.raises(RunError, match=r"^about \d\d of the 200 "):
        list(itertools.islice(batches, 50))


def test_a_cached_run_needs_its_files_only_if_the_cache_is_damaged_too(monkeypatch):
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", str(Path("cache").resolve()))
    images(24)
    expected = list(itertools.islice(reader().endless(), 6))
    batches = reader(cache=True).endless()
    shutil.rmtree("p")
    assert_identical(list(itertools.islice(batches, 6)), expected)
    (file,) = Path("cache").rglob("*.pixels")
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(RunError, match=r"^24 of the 24 training images"):
        next(batches)


@pytest.mark.parametrize(("name", "workers"), [("valid", 0), ("infer", 1)])
def test_a_held_out_set_is_never_scored_in_part(name, workers):
    files, loader = images(6), build_loader(name, {"path": "p", "workers": workers})
    files[4].rename("away.png")
    with pytest.raises(RunError, match=r"^the 6 images in p .*p/004\.png.* Put them back"):
        list(loader)
    Path("away.png").rename(files[4])
    assert len(list(loader)) == 6


def test_nor_are_clips():
    Path("p").mkdir()
    Path("p/a_16x16_30fps_8bit_420.yuv").write_bytes(bytes(2 * 384))
    loader = build_loader("infer", {"path": "p"})
    shutil.rmtree("p")
    with pytest.raises(RunError, match=r"\.yuv is gone"):
        list(loader)
