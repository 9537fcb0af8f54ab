import copy
import functools
import sys

import DISTS_pytorch
import lpips
import pytest
import skimage.data
import torch
import torchvision
from helpers import run
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open

from compressai_runner import METRICS, InputError
from compressai_runner.perceptual import distances, scores
from compressai_runner.perceptual.distances import MIN_SIDE, NAMES, describe, load_distance
from compressai_runner.perceptual.scores import score

CPU = torch.device("cpu")
loaded = functools.cache(lambda name: load_distance(name, CPU))
each_distance = pytest.mark.parametrize("name", NAMES)


def pair(height, width, top=0):
    original = torch.tensor(skimage.data.coffee()[top : top + height, :width]).permute(2, 0, 1)
    return original, original.roll(1, 2) // 24 * 24


def batches():
    """Two decoded images, and their originals."""
    originals, decoded = zip(pair(33, 40), pair(33, 40, top=200), strict=True)
    return torch.stack(decoded) / 255, torch.stack(originals) / 255


@pytest.fixture
def torchvisions_download(monkeypatch):
    """Gives torchvision's VGG-16 the weights that it would fetch from its own host."""
    with torch.device("meta"):
        vgg = torchvision.models.vgg16()
    with safe_open(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"), "pt") as file:
        weights = {k: file.get_tensor(k).clone() for k in vgg.state_dict() if "features" in k}
    vgg.load_state_dict(weights, strict=False, assign=True)
    monkeypatch.setattr(torchvision.models, "vgg16", lambda pretrained: copy.deepcopy(vgg))


@pytest.mark.slow
@each_distance
def test_it_agrees_with_its_library(name, torchvisions_download, monkeypatch):
    x_hat, x = batches()
    if name == "lpips":
        expected = lpips.LPIPS(net="vgg")(2 * x - 1, 2 * x_hat - 1).flatten()
    else:
        with monkeypatch.context() as patch:  # where it looks for its head
            patch.setattr(sys, "prefix", DISTS_pytorch.__path__[0])
            expected = DISTS_pytorch.DISTS()(x, x_hat)
    torch.testing.assert_close(loaded(name)(x_hat, x), expected.detach())
    with torch.autocast("cpu"):
        assert score(name, *pair(33, 40), CPU) == pytest.approx(expected[0].item(), abs=1e-5)
        torch.testing.assert_close(loaded(name)(x_hat, x), expected.detach())


def test_all_losses_and_scores_share_one_vgg(monkeypatch):
    monkeypatch.setattr(distances, "_vggs", {})
    with torch.inference_mode():
        networks = [load_distance(name, CPU) for name in (*NAMES, *NAMES)]
    sizes = {p.data_ptr(): p.numel() for network in networks for p in network.parameters()}
    assert 14.7e6 < sum(sizes.values()) < 14.8e6
    x_hat, x = batches()
    networks[0](x_hat.requires_grad_(), x).sum().backward()
    assert x_hat.grad.any()


@each_distance
def test_it_is_frozen_and_its_gradient_leads_to_the_original(name):
    distance = loaded(name).train()
    assert not any(module.training for module in distance.modules())
    assert not any(parameter.requires_grad for parameter in distance.parameters())
    x_hat, x = batches()
    before = distance(x_hat.requires_grad_(), x)
    before.sum().backward()
    assert (distance(x_hat.detach() - 0.002 * x_hat.grad.sign(), x) < before).all()


@each_distance
def test_a_perfect_flat_image_has_a_finite_gradient(name):
    x_hat = torch.zeros(1, 3, MIN_SIDE, MIN_SIDE, requires_grad=True)
    (found,) = loaded(name)(x_hat, x_hat.detach())
    found.backward()
    assert abs(found) < 1e-4 and x_hat.grad.isfinite().all()


@pytest.mark.slow
@each_distance
def test_it_compiles_as_one_graph(name):
    compiled = torch.compile(loaded(name), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*batches()), loaded(name)(*batches()))


@each_distance
@pytest.mark.filterwarnings("error")
def test_building_it_offline_leaves_no_trace(name, capfd, monkeypatch):
    first, state = loaded(name), torch.get_rng_state()
    capfd.readouterr()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_distance(name, CPU).network is not first.network
    assert torch.equal(state, torch.get_rng_state()) and capfd.readouterr() == ("", "")
    assert lpips.pretrained_networks.tv is DISTS_pytorch.DISTS_pt.models is torchvision.models


@pytest.mark.slow
@each_distance
@pytest.mark.parametrize("size", [(17, 321), (325, 19)])
def test_tiles_give_the_whole_images_score(name, size, monkeypatch):
    whole = loaded(name)(*(each[None] / 255 for each in pair(*size))).item()
    assert score(name, *pair(*size), CPU) == pytest.approx(whole, abs=2e-6)
    monkeypatch.setattr(scores, "MAX_WHOLE", 0)
    monkeypatch.setattr(scores, "_TILE", 160)
    assert score(name, *pair(*size), CPU) == pytest.approx(whole, abs=2e-6)


@each_distance
def test_only_an_image_that_is_too_small_has_no_score(name):
    assert score(name, *pair(MIN_SIDE - 1, 40), CPU) is None
    assert score(name, *pair(MIN_SIDE, MIN_SIDE), CPU) > 0


@pytest.mark.slow
def test_the_result_names_the_library_and_the_weights():
    for name, library in [("lpips", "lpips 0.1."), ("dists", "DISTS-pytorch 0.1")]:
        assert describe(name)["library"].startswith(library)
        assert describe(name)["weights"] == "timm/vgg16.tv_in1k, sha256 57b026918159a6bf"


def test_missing_or_damaged_weights_say_how_to_get_them(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    command = "hf download timm/vgg16.tv_in1k model.safetensors"
    with pytest.raises(InputError, match=f"lpips needs .*{command}\n.*no network.*HF_HOME"):
        load_distance("lpips", CPU)
    repo, commit = tmp_path / "models--timm--vgg16.tv_in1k", "0" * 40
    for file in ("refs/main", f"snapshots/{commit}/model.safetensors"):
        (repo / file).parent.mkdir(parents=True, exist_ok=True)
        (repo / file).write_text(commit)
    with pytest.raises(InputError, match=f"cannot read .*{command} --force-download"):
        load_distance("dists", CPU)


def test_a_missing_package_or_a_wrong_name_is_an_input_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "DISTS_pytorch", None)
    with pytest.raises(InputError, match=r"dists needs the perceptual extra.*DISTS-pytorch"):
        load_distance("dists", CPU)
    with pytest.raises(InputError, match="Did you mean 'lpips'"):
        METRICS.chosen(["lpip"])


@pytest.mark.slow
def test_importing_the_package_imports_none_of_the_libraries():
    script = "import sys, compressai_runner.scoring.metrics; print(*sys.modules)"
    imported = set(run([sys.executable, "-c", script], check=True).stdout.split())
    libraries = {"lpips", "DISTS_pytorch", "torch_fidelity", "torchvision", "huggingface_hub", "av"}
    assert not imported & libraries
