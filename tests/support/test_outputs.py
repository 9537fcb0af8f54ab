"""The one writer: racing, kills, permissions, links, devices and full disks."""

import multiprocessing
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from compressai_runner.support.errors import InputError, WriteError
from compressai_runner.support.outputs import Output, WouldLose, planned

OUT = Output(Path("out"))


def test_only_the_same_bytes_or_force_replace_a_file():
    OUT.path.touch()  # as `mktemp` leaves it
    OUT.write(b"one")
    OUT.write(b"one")
    for other in (b"two", b"on", b"one more"):
        with pytest.raises(WouldLose, match=r"^out holds something else.*--force"):
            OUT.write(other)
    assert OUT.path.read_bytes() == b"one"
    Output(OUT.path, force=True).write(b"two")
    assert OUT.path.read_bytes() == b"two" and os.listdir() == ["out"]


def test_a_writer_that_ends_second_does_not_touch_the_first_ones_file():
    with pytest.raises(WouldLose), OUT.writer() as slow:
        slow.write(b"s" * 50_000)
        OUT.write(b"quick")
        slow.write(b"s" * 50_000)
    assert OUT.path.read_bytes() == b"quick" and os.listdir() == ["out"]


@pytest.mark.parametrize("kinds", [1, 6])
def test_of_writers_that_end_together_those_with_the_files_content_succeed(kinds):
    barrier, contents = Barrier(6), [bytes([n % kinds]) * 20_000 for n in range(6)]

    def write(content):
        try:
            with OUT.writer() as file:
                file.write(content)
                barrier.wait(30)
        except WouldLose:
            return False
        return True

    for _ in range(10):
        with ThreadPoolExecutor(6) as pool:
            succeeded = list(pool.map(write, contents))
        assert succeeded == [content == OUT.path.read_bytes() for content in contents]
        assert os.listdir() == ["out"]
        OUT.path.unlink()


def test_what_killed_writers_leave_does_not_pile_up():
    def die():
        with OUT.writer(), OUT.writer():
            os.kill(os.getpid(), signal.SIGKILL)

    for _ in range(3):
        (process := multiprocessing.get_context("fork").Process(target=die)).start()
        process.join()
        assert len(os.listdir()) == 2
    OUT.write(b"whole")
    assert os.listdir() == ["out"]


def test_a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own():
    Path("usual").touch()
    OUT.write(b"one")
    assert OUT.path.stat().st_mode == Path("usual").stat().st_mode
    OUT.path.chmod(0o600)
    OUT.write(b"one")
    assert stat.S_IMODE(OUT.path.stat().st_mode) == 0o600


def test_a_link_is_written_through_and_is_no_way_to_replace_an_input():
    OUT.path.symlink_to("far/real")
    OUT.write(b"one")
    assert OUT.path.is_symlink() and Path("far/real").read_bytes() == b"one"
    with pytest.raises(InputError, match="out is an input too"):
        planned([OUT.path], True, [Path("far/real")])


def test_a_device_is_written_to_and_stays():
    (null,) = planned([Path(os.devnull)], False)
    null.write(b"one")
    assert null.path.is_char_device()


def test_a_folder_without_permission_is_refused_before_the_work(tmp_path):
    def attempt():
        if not os.getuid():  # who may write anywhere
            os.setuid(65534)
        with pytest.raises(InputError, match=r"cannot write in .*shut: Permission denied"):
            planned([Path("shut/new/out")], True)

    tmp_path.chmod(0o755)
    Path("shut").mkdir(0o555)
    (process := multiprocessing.get_context("fork").Process(target=attempt)).start()
    process.join()
    assert process.exitcode == 0


NOISE = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)


@pytest.mark.parametrize(
    "save",
    [
        lambda file: torch.save(torch.from_numpy(NOISE), file),
        lambda file: tifffile.imwrite(file, NOISE),
        lambda file: np.save(file, NOISE),
        lambda file: Image.fromarray(NOISE).save(file, "BMP"),
        lambda file: Image.fromarray(NOISE).save(file, "PNG"),
        lambda file: file.write(bytes(2000)),  # which fails only when it is flushed
    ],
)
def test_no_room_is_reported_with_the_users_path_whoever_writes(save):
    OUT.path.write_text("before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(WriteError) as caught, Output(OUT.path, force=True).writer() as file:
            save(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(caught.value).startswith("cannot write out: File too large. Make room")
    assert OUT.path.read_text() == "before" and os.listdir() == ["out"]
