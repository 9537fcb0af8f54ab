"""A GPU is chosen only once it has run a kernel. The errors' words are torch's own."""

import warnings

import pytest
import torch

from compressai_runner.support import devices
from compressai_runner.support.devices import choose_device
from compressai_runner.support.errors import InputError


@pytest.fixture
def no_kernels(stand_in, monkeypatch):
    def ones(*sizes, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    stand_in.capability = (7, 0)
    monkeypatch.setattr(torch, "ones", ones)
    return "has no kernels for this GPU (Pretend GPU, compute capability 7.0). Install a build"


@pytest.fixture
def old_driver(monkeypatch):
    def is_available():
        text = (
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 11)."
        )
        warnings.warn(text, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    return "the NVIDIA driver is too old for torch"


@pytest.fixture
def cpu_build(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: f"/usr/bin/{name}")
    return "this torch was built without CUDA"


@pytest.mark.parametrize("fault", ["no_kernels", "old_driver", "cpu_build"])
def test_auto_says_why_it_takes_the_cpu_and_cuda_is_refused(request, capsys, fault):
    cure = request.getfixturevalue(fault)
    assert choose_device("auto").type == "cpu"
    said = capsys.readouterr().err
    assert said.startswith("warning: using the CPU, because ") and cure in said
    for name, rank in (("cuda", None), ("auto", 0)):
        with pytest.raises(InputError) as refusal:
            choose_device(name, rank)
        assert cure in str(refusal.value)


def test_a_gpu_that_works_is_taken_without_a_word(stand_in, capsys):
    assert choose_device("auto") == torch.device("cuda", 0) and not capsys.readouterr().err
