"""Other training images are refused on a resume. Validation may change, and must fit."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, record, rows
from PIL import Image

from compressai_runner import InputError
from compressai_runner.data import file_source, workers
from compressai_runner.data.loaders import build_loader
from compressai_runner.support import memory

QUICK = ["optimizers.net=adam", "loaders.train.batch_size=1", "steps_per_epoch=1"]


def write_bmp(file, seed):
    Path(file).parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (128, 128, 3), "uint8")).save(file)


def as_stored_earlier():
    content = checkpoint("runs/tiny")
    del content["data_details"], content["parts"]["watchdog"]["probe"]
    torch.save(content, "runs/tiny/checkpoints/last.pt")


@pytest.mark.slow
def test_a_copy_of_the_images_goes_on_and_another_image_of_the_same_size_does_not(train):
    for n in range(3):
        write_bmp(f"a/{n}.bmp", n)
    keys = [*QUICK, "loaders.valid=null"]
    train(*keys, "loaders.train.path=a", "steps=1")
    as_stored_earlier()
    train(*keys, "loaders.train.path=a", "steps=2")
    shutil.copytree("a", "b", copy_function=shutil.copy)
    train(*keys, "loaders.train.path=b", "steps=3")
    write_bmp("b/1.bmp", 9)
    with pytest.raises(InputError, match=r"loaders\.train\.path: .* sizes, but other content"):
        train(*keys, "loaders.train.path=b", "steps=4")


def test_a_large_set_is_read_in_pieces_and_only_if_a_file_was_touched(monkeypatch):
    write_bmp("a/0.bmp", 0)
    monkeypatch.setattr(file_source, "_BYTES_TO_READ", 1)
    source = file_source.FileSource(Path("a"), ["0.bmp"], "a")
    first = source.content({})
    assert source.content(first | {"content": "unread"})["content"] == "unread"
    Path("a/0.bmp").write_bytes(Path("a/0.bmp").read_bytes()[:-1] + b"?")
    assert source.content(first)["content"] == first["content"]
    write_bmp("a/0.bmp", 1)
    assert source.content(first)["content"] != first["content"]


@pytest.mark.slow
@pytest.mark.parametrize("is_earlier", [False, True])
def test_scores_of_other_validation_settings_are_not_compared(train, is_earlier):
    picture = np.full((192, 192, 3), 255, "uint8")
    picture[64:128, 64:128] = (
        20  # which an untrained model, whose output is dark, gets nearly right
    )
    Image.fromarray(picture).save("held.png")
    keys = [*QUICK, "loaders.valid.path=held.png", "callbacks.early_stop.patience=1"]
    keys += ["schedulers.net={type: plateau, patience: 0}"]
    train(*keys, "loaders.valid.crop=64", "steps=1")
    if is_earlier:
        as_stored_earlier()
    runner = train(*keys, "steps=3")
    first, *_, last = (row["loss"] for row in rows("runs/tiny", loader="valid"))
    assert last > 10 * first and runner.step == 3 and not record("runs/tiny")["rollbacks"]
    assert checkpoint("runs/tiny", "best")["step"] == 3
    assert checkpoint("runs/tiny", "best-earlier-1")["step"] == 1
    assert len({row["lr"] for row in rows("runs/tiny", per="step")}) == 1


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    Image.new("RGB", (6000, 4000)).save(file := tmp_path_factory.mktemp("large") / "a.jpg")
    return file


def test_photos_that_would_not_fit_the_gpu_are_refused_at_the_start(train, stand_in, large):
    keys = [*QUICK, "engine={device: cuda, graph: false}", f"loaders.valid.path={large}", "steps=1"]
    with pytest.raises(InputError, match=r"6000x4000 .* CUDA memory.* loaders\.valid\.crop=\d+"):
        train(*keys, "model={N: 128, M: 192}")  # the gpu preset's, on 8.6 GB
    assert not Path("runs/tiny").exists()


@pytest.mark.slow
def test_the_crop_that_a_refusal_names_fits(train, large, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 200_000_000)
    keys = [*QUICK, f"loaders.valid.path={large}", "steps=1"]
    with pytest.raises(InputError, match="CPU memory") as refusal:
        train(*keys)
    assert train(*keys, str(refusal.value).split()[-1].rstrip(".")).step == 1


def test_workers_keep_few_large_photos_waiting(large, monkeypatch):
    monkeypatch.setattr("compressai_runner.data.held_out.workers_for", lambda *_: 8)
    monkeypatch.setattr(
        "compressai_runner.data.held_out.prefetched",
        lambda f, jobs, _: workers.prefetched(f, jobs, 0),
    )
    loader = build_loader("valid", {"path": str(large)})
    assert loader.workers == 1
    assert loader.host_bytes(pinned=True) == 2**29 + 2 * 6000 * 4000 * 3 * 4
