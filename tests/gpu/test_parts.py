"""The fast layers and the training images, on the device."""

import itertools

import pytest
import torch
from helpers import assert_identical
from layers import LAYERS, assert_form_is_right

from compressai_runner.data.loaders import build_loader

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_form_has_the_originals_outputs_and_gradients(name, size):
    assert_form_is_right(name, size, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("place", "workers"), [((), 0), ((6, 1, 2), 1)])
def test_images_kept_on_the_gpu_give_the_same_samples(photos, place, workers, capsys):
    def samples(**settings):
        spec = {"path": str(photos), "crop": 32, "batch_size": 4, "workers": workers}
        spec["augment"] = ["hflip", "vflip", "transpose", "shuffle_channels"]
        stream = build_loader("train", spec | settings)
        stream.prepare(torch.device("cuda", 0), 60)
        return torch.cat(list(itertools.islice(stream.batches(7, *place), 60)))

    resident = samples()
    assert resident.is_cuda and "Keeping the training images on" in capsys.readouterr().out
    assert_identical(resident, samples(cache=False))
