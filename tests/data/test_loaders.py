import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from compressai_runner import InputError
from compressai_runner.data.loaders import build_loader
from compressai_runner.media.folders import list_images


def touch(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()


def first(stream, count, **place):
    batches = stream.batches(seed=place.pop("seed", 0), **place)
    taken = torch.cat(list(itertools.islice(batches, count)))
    batches.close()
    return taken


def test_each_loader_takes_its_own_side_of_a_split():
    touch("p/train/a.png", "p/Test/b.png")
    assert list_images("p", "train")[1] == ["a.png"]
    assert list_images("p", "valid")[1] == list_images("p", "infer")[1] == ["b.png"]
    assert list_images("p", "valid", split="train")[1] == ["a.png"]
    assert len(list_images("p", "train", split=".")[1]) == 2


def test_vimeo_lists_give_the_files_that_compressai_reads():
    from compressai.datasets import Vimeo90kDataset

    touch("v/sequences/.keep")
    Path("v/tri_trainlist.txt").write_bytes(b"00001/0001\r\n00001/0002\r\n\r\n")
    Path("v/tri_testlist.txt").write_text("00002/0001\n")
    for kind in ("train", "valid"):
        theirs = Vimeo90kDataset("v", split=kind).samples
        assert [f"v/{name}" for name in list_images("v", kind)[1]] == theirs


@pytest.mark.parametrize(("path", "message"), [("absent", "no folder absent"), (".", "no images")])
def test_a_missing_or_empty_folder_is_refused(path, message):
    with pytest.raises(InputError, match=rf"loaders\.train\.path: .*{message}"):
        build_loader("train", {"path": path})


@pytest.mark.slow
@given(start=st.integers(0, 30), ranks=st.sampled_from([1, 2, 4]), seed=st.integers(0, 2**40))
def test_a_sample_depends_on_its_number_alone(photos, start, ranks, seed):
    spec = {"path": str(photos), "crop": 16, "augment": ["hflip", "vflip", "shuffle_channels"]}
    one_by_one = first(build_loader("train", spec | {"batch_size": 1}), start + 4, seed=seed)
    stream = build_loader("train", spec | {"batch_size": 4})
    shares = [first(stream, 1, seed=seed, start=start, rank=r, ranks=ranks) for r in range(ranks)]
    assert_identical(torch.cat(shares), one_by_one[start:])


def test_each_pass_has_every_image_once_in_a_new_order():
    images = [torch.full((3, 8, 8), n, dtype=torch.uint8) for n in range(12)]
    stream = build_loader("train", {"dataset": images, "crop": 4, "batch_size": 4, "workers": 0})
    passes = (first(stream, 6)[:, 0, 0, 0] * 255).round().view(2, 12).tolist()
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(12))
    assert passes[0] != passes[1]


def test_crops_cover_the_image_and_flip_half_the_time():
    ramp = torch.arange(5, dtype=torch.uint8).expand(3, 4, 5)
    stream = build_loader("train", {"dataset": [ramp], "crop": 4, "batch_size": 64, "workers": 0})
    lines = {tuple(row) for row in (first(stream, 1)[:, 0, 0] * 255).round().tolist()}
    assert lines == {(0, 1, 2, 3), (1, 2, 3, 4), (3, 2, 1, 0), (4, 3, 2, 1)}


def test_a_datasets_own_randomness_is_the_same_with_any_workers(photos):
    from compressai.datasets import ImageFolder

    dataset = ImageFolder(photos, transforms.Compose([transforms.RandomCrop(32), np.array]))
    spec = {"dataset": dataset, "crop": 32, "batch_size": 4}
    alone, helped = (first(build_loader("train", spec | {"workers": n}), 4) for n in (0, 2))
    assert_identical(alone, helped)
    assert len(alone.flatten(1).unique(dim=0)) == 16


def test_an_iterable_dataset_streams_and_can_start_in_the_middle():
    class Noise(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.rand(3, 9, 9), "label") for _ in range(5))

    stream = build_loader("train", {"dataset": Noise, "crop": 8, "batch_size": 2})
    assert_identical(first(stream, 2, start=8), first(stream, 6)[8:])


def test_a_dataset_on_another_scale_is_refused():
    with pytest.raises(InputError, match="floats from 0 to 1"):
        build_loader("train", {"dataset": [torch.full((3, 8, 8), 200.0)], "crop": 8})


def test_bad_training_images_are_named_and_skipped(photos, capsys):
    shutil.copytree(photos / "train", "p")
    Image.new("RGB", (63, 1024)).save("p/narrow.png")
    Path("p/text.png").write_text("not found")
    Path("p/cut.png").write_bytes(Path("p/0.png").read_bytes()[:5000])
    stream = build_loader("train", {"path": "p", "crop": 64, "batch_size": 11})
    assert "narrow.png is 63x1024" in stream.notes[0] and "text.png" in stream.notes[1]
    assert first(stream, 2).shape == (22, 3, 64, 64)
    assert capsys.readouterr().err.count("cut.png") == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_test_image_is_refused_before_training(photos, workers):
    shutil.copytree(photos / "test", "p")
    Path("p/cut.png").write_bytes(Path("p/0.png").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"^loaders.infer.path: p/cut\.png"):
        build_loader("infer", {"path": "p", "workers": workers})


def test_held_out_images_share_a_batch_only_with_their_own_size():
    images = [torch.zeros(3, side, 8) for side in (8, 9, 8, 8, 9)]
    loader = build_loader("valid", {"dataset": images, "batch_size": 2})
    assert [(len(batch), batch.shape[2]) for batch in loader] == [(2, 8), (2, 9), (1, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [list, iter])
def test_a_dataset_of_one_channel_is_repeated_with_a_warning(kind, fit, capsys):
    class Gray(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.rand(4, 1, 64, 64))

    dataset = list(Gray()) if kind is list else Gray()
    fit(loaders={"train": {"dataset": dataset, "crop": 64, "batch_size": 2, "workers": 0}}, steps=3)
    assert capsys.readouterr().err.count("gray repeated as RGB") == 1
