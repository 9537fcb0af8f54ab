import pickle
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from compressai.datasets import PreGeneratedMemmapDataset

from compressai_runner import InputError
from compressai_runner.data.loaders import build_loader
from compressai_runner.data.patches import Patches


def pieces(height, width, count=4):
    photo = skimage.data.astronaut()
    return np.stack([photo[9 * n : 9 * n + height, 4 * n : 4 * n + width] for n in range(count)])


def batch_of(name, **spec):
    (batch,) = build_loader(name, {"workers": 0, "batch_size": 16, **spec}).batches()
    return (batch * 255).round().byte().permute(0, 2, 3, 1).numpy()


def test_a_pregenerated_folder_gives_each_loader_the_patches_that_compressai_reads():
    Path("set").mkdir()
    pieces(256, 256).tofile("set/training.npy")
    pieces(256, 256, 2)[:, ::-1].tofile("set/validation.npy")
    theirs = PreGeneratedMemmapDataset("set", split="valid")
    assert np.array_equal(batch_of("valid", path="set"), np.stack([theirs[0], theirs[1]]))
    stream = build_loader("train", {"path": "set", "workers": 0})
    (picture,) = stream.source.pictures(3)
    assert len(stream.source) == 4
    assert torch.equal(picture.pixels.permute(1, 2, 0), torch.from_numpy(pieces(256, 256)[3]))


def test_an_array_with_a_header_states_its_own_size():
    np.save("set.npy", pieces(64, 96))
    assert np.array_equal(batch_of("valid", path="set.npy"), pieces(64, 96))


@pytest.mark.parametrize(("height", "width", "count"), [(128, 128, 8), (256, 448, 4), (64, 64, 3)])
def test_bare_patches_of_another_size_are_refused_until_it_is_given(height, width, count):
    pieces(height, width, count).tofile("set.npy")
    with pytest.raises(InputError, match=r"not of 256x256.*image_size"):
        batch_of("valid", path="set.npy")
    dataset = {"type": "patches", "path": "set.npy", "image_size": [height, width]}
    assert np.array_equal(batch_of("valid", dataset=dataset), pieces(height, width, count))


def test_a_worker_is_sent_the_path_and_not_the_pixels():
    np.random.default_rng(0).integers(256, size=(2, 256, 256, 3), dtype=np.uint8).tofile("set.npy")
    sent = pickle.dumps(patches := Patches("set.npy"))
    assert len(sent) < 200 and np.array_equal(pickle.loads(sent)[1], patches[1])
