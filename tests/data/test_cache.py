import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical, assert_same_run, wait_for
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from compressai_runner.data import cache, file_source
from compressai_runner.data.loaders import build_loader
from compressai_runner.data.streams import cached_stream
from compressai_runner.data.streams.cropping import Cropper, gather

AUGMENT = ["hflip", "vflip", "transpose", "shuffle_channels"]
SPEC = {"path": "p", "crop": 32, "batch_size": 4, "augment": AUGMENT, "workers": 0}


@pytest.fixture(autouse=True)
def folder(photos, in_own_folder, monkeypatch):
    shutil.copytree(photos, "p/all")
    monkeypatch.setenv("COMPRESSAI_RUNNER_CACHE", str(Path("cache").resolve()))


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes into a cache."""
    names, read = [], cache.read_image
    monkeypatch.setattr(cache, "read_image", lambda p, **k: names.append(p.name) or read(p, **k))
    return names


def samples(count=8, place=(), **changes):
    stream = build_loader("train", SPEC | changes)
    stream.prepare(torch.device("cpu"), count)
    batches = stream.batches(7, *place)
    taken = torch.cat(list(itertools.islice(batches, count)))
    batches.close()
    return taken


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_cached_samples_are_the_uncached_ones_whatever_the_files(workers, monkeypatch):
    monkeypatch.setattr(cache.DecodedCache, "images_in_a_job", 3)
    Path("p/cut.png").write_bytes(Path("p/all/train/0.png").read_bytes()[:5000])
    Image.new("RGB", (31, 99)).save("p/narrow.png")
    turned = Image.open("p/all/test/1.png")
    exif = turned.getexif()
    exif[0x0112] = 6
    turned.convert("L").save("p/é [1].jpg", exif=exif)
    expected = samples(cache=False)
    assert not Path("cache").exists()
    assert_identical(samples(workers=workers), expected)
    assert_identical(samples(workers=workers), expected)
    assert len(list(Path("cache").rglob("*.pixels"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("place", "workers"), [((), 0), ((6, 1, 2), 1)])
def test_images_kept_on_the_device_give_the_same_samples(place, workers, monkeypatch, capsys):
    monkeypatch.setattr(cached_stream, "room_on", lambda device: 10**9)
    Path("p/cut.png").write_bytes(Path("p/all/train/0.png").read_bytes()[:5000])
    resident = samples(60, place, workers=workers)
    assert "Keeping the training images on" in capsys.readouterr().out
    assert_identical(resident, samples(60, place, cache=False))


@given(height=st.integers(4, 9), width=st.integers(4, 9), seed=st.integers(0, 999))
@pytest.mark.parametrize(("size", "augment"), [((4, 4), AUGMENT), ((3, 4), ["hflip", "vflip"])])
def test_a_gathered_crop_is_the_sliced_one(size, augment, height, width, seed):
    flat = torch.arange(5 + 3 * height * width)
    window = Cropper(size, augment).draw(height, width, np.random.default_rng(seed))
    walks = torch.tensor([window.walk(5, height, width)])
    assert_identical(gather(flat, walks, size)[0], window.cut(flat[5:].view(3, height, width)))


def test_each_image_is_decoded_once_and_again_only_when_it_changes(decoded, monkeypatch):
    samples(crop=180)
    assert len(decoded) == 11
    samples()
    assert sorted(decoded[11:]) == ["1.png", "2.png"]  # too small for the first crop
    file, before = Path("p/all/train/3.png"), Path("p/all/train/3.png").stat()
    Image.new("RGB", (210, 200), "red").save(file)
    os.truncate(file, before.st_size)  # the same size and date, as a careful copy leaves them
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.copy("p/all/test/0.png", "p/new.png")
    Path("p/all/train/4.png").unlink()
    assert_identical(samples(), samples(cache=False))
    assert sorted(decoded[13:]) == ["3.png", "new.png"]
    monkeypatch.setattr(file_source, "read_header", None)  # not even the headers are read again
    samples()


def test_a_run_keeps_its_pixels_while_another_rebuilds_the_cache():
    running = build_loader("train", SPEC)
    running.prepare(torch.device("cpu"), 8)
    expected = samples()
    for file in Path("p").rglob("*.png"):
        Image.new("RGB", (40, 40), "blue").save(file)
    assert_identical(samples(), samples(cache=False))
    assert_identical(torch.cat(list(itertools.islice(running.batches(7), 8))), expected)
    assert [file.stat().st_size for file in Path("cache").rglob("*.pixels")] == [13 * 3 * 40 * 40]


def test_a_cache_of_another_version_is_not_read(decoded, monkeypatch):
    expected = samples()
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert_identical(samples(), expected)
    assert len(decoded) == 2 * 13


def test_what_reading_loses_is_still_said_of_cached_images():
    Image.fromarray(np.full((40, 40), 255, np.uint16)).save("p/deep.png")
    samples()
    assert build_loader("train", SPEC).notes == ["1 of the images: reduced to 8 bits"]


@pytest.mark.parametrize("victim", ["index", "*.pixels"])
def test_a_damaged_cache_is_built_again(victim):
    expected = samples()
    os.truncate(next(Path("cache").rglob(victim)), 100)
    assert_identical(samples(), expected)


def zero(start=0, count=None):
    (file,) = Path("cache").rglob("*.pixels")
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(bytes(count or file.stat().st_size))
    return file


@pytest.mark.parametrize(("damage", "images"), [((), 13), ((200_000, 3), 1)])
def test_zeroed_images_are_decoded_again_once(damage, images, decoded, capsys):
    expected, whole = samples(), next(Path("cache").rglob("*.pixels")).read_bytes()
    file = zero(*damage)
    for warnings in (1, 0):
        assert_identical(samples(), expected)
        assert len(decoded) == 13 + images and file.read_bytes() == whole
        assert capsys.readouterr().err.count("is damaged") == warnings


@pytest.mark.slow
@pytest.mark.parametrize("damage", [zero, lambda: os.truncate(zero(), 0)], ids=["zeroed", "cut"])
@pytest.mark.parametrize("way", ["alone", "workers", "resident"])
def test_damage_in_mid_run_changes_no_sample(damage, way, monkeypatch):
    monkeypatch.setattr(cached_stream, "room_on", lambda device: 10**9 * (way == "resident"))
    stream = build_loader("train", SPEC | {"workers": 2 * (way == "workers")})
    stream.prepare(torch.device("cpu"), None)
    batches = stream.batches(7)
    before = list(itertools.islice(batches, 18))
    time.sleep(0.2)  # the workers wait, and the file's date moves on
    damage()
    assert_identical(torch.cat([*before, *itertools.islice(batches, 12)]), samples(30, cache=False))


def test_a_start_reads_no_pixels(monkeypatch):
    samples()
    monkeypatch.setattr(cache, "_checksum", None)
    build_loader("train", SPEC).prepare(torch.device("cpu"), None)


BUILD = """
import sys, time, torch
from pathlib import Path
from compressai_runner.data import cache
from compressai_runner.data.loaders import build_loader
read, cache.SECONDS_BETWEEN_COMMITS, cache.DecodedCache.images_in_a_job = (
    cache.read_image, 0, 1
)

def stalling(path, done=[], **keys):
    if len(done) == 5:
        Path("stalled").touch()
        time.sleep(600)
    done.append(path)
    return read(path, **keys)

cache.read_image = stalling
build_loader("train", {"path": "p", "crop": 32, "workers": 0}).prepare(torch.device("cpu"), None)
"""


@pytest.mark.slow
def test_a_second_run_waits_for_the_builder_and_finishes_after_its_kill(warm, decoded, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", BUILD]) as builder:
        try:
            wait_for(Path("stalled").exists, builder)
            monkeypatch.setattr(cache, "say", lambda waiting: builder.kill())
            assert_identical(samples(), samples(cache=False))
            assert builder.wait(5) == -signal.SIGKILL and len(decoded) == 13 - 5
        finally:
            builder.kill()


@pytest.mark.parametrize("trouble", ["small", "unwritable"])
def test_the_cache_steps_aside_on_a_disk_that_cannot_take_it(trouble, monkeypatch, capsys):
    if trouble == "small":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2_000_000))
    else:
        Path("cache").touch()
    assert_identical(samples(), samples(cache=False))
    assert "COMPRESSAI_RUNNER_CACHE" in capsys.readouterr().err and not list(
        Path().rglob("*.pixels")
    )


def test_a_run_that_does_not_get_through_the_images_decodes_no_cache_unless_told_to(decoded):
    samples(3)
    assert not decoded
    samples(3, cache=True)
    assert len(decoded) == 13


def test_a_cache_goes_after_a_month_without_use():
    samples(path="p/all/train")
    samples(path="p/all/test")
    old, recent = sorted(Path("cache/decoded").iterdir())
    for file in old.iterdir():
        os.utime(file, (0, 0))
    samples()
    assert not old.exists() and recent.exists()


@pytest.mark.slow
def test_a_run_is_the_same_with_the_cache_and_without(train):
    train("name=with")
    assert list(Path("cache").rglob("*.pixels"))
    train("name=without", "loaders.train.cache=false")
    assert_same_run("runs/with", "runs/without")
