"""The fast layers, SOAP's eigenbases and the training images, on the device."""

import itertools

import pytest
import torch
from helpers import assert_identical
from layers import LAYERS, assert_form_is_right

from compressai_runner.data.loaders import build_loader
from compressai_runner.optim.eigenbases import Eigenbases, first_state

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_form_has_the_originals_outputs_and_gradients(name, size):
    assert_form_is_right(name, size, "cuda")


@pytest.mark.parametrize("rank", [3, 800])
def test_bases_follow_a_covariance_that_was_gathered_in_tf32(rank):
    spread = torch.logspace(0, -5, 192)[:, None] * torch.randn(192, rank)
    gradient = (torch.linalg.qr(torch.randn(192, 192)).Q @ spread).cuda()
    state = first_state(torch.randn_like(gradient), 0.01)
    bases = Eigenbases([state])
    torch.set_float32_matmul_precision("high")
    try:
        bases.observe(gradient.flatten(), torch.ones(()).cuda())
        for _ in range(3):
            bases.renew(torch.ones_like(gradient).flatten())
    finally:
        torch.set_float32_matmul_precision("highest")
    q, gradient = state["Q"][0].cpu(), gradient.cpu()
    torch.testing.assert_close(q.T @ q, torch.eye(192), rtol=0, atol=1e-4)
    assert (q[:, 100:].T @ gradient).norm() < 0.01 * gradient.norm()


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
