import numpy as np
import pytest
import scipy.linalg
import skimage.data
import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.metrics.pairwise import polynomial_kernel
from torch_fidelity import FeatureExtractorInceptionV3, feature_extractor_inceptionv3

from compressai_runner import InputError
from compressai_runner.perceptual import sets
from compressai_runner.perceptual.inception import WEIGHTS_VARIABLE, patch_corners, patch_features
from compressai_runner.perceptual.sets import describe, fid, kid, set_problem

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def default_weights(monkeypatch):
    monkeypatch.delenv(WEIGHTS_VARIABLE, raising=False)


def photo(height, width):
    return torch.tensor(skimage.data.astronaut()[:height, :width]).permute(2, 0, 1)


def features(count, size):
    return torch.rand(count, size), 1.2 * torch.rand(count, size) ** 2


def test_the_patches_are_a_grid_and_a_shifted_grid():
    grid = [(top, left) for top in (0, 256) for left in (0, 256, 512)]
    assert patch_corners(512, 768) == [*grid, (128, 128), (128, 384)]
    assert patch_corners(383, 400) == [(0, 0)]
    assert patch_features(photo(255, 400), CPU).shape == (0, 2048)


@pytest.mark.slow
def test_the_features_are_torchvisions_with_its_documented_scaling():
    network = torchvision.models.inception_v3(
        aux_logits=False, init_weights=False, transform_input=True
    )
    file = hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors")
    network.load_state_dict(load_file(file))
    network.fc = torch.nn.Identity()
    pixels = photo(384, 400)
    patches = torch.stack([pixels[:, :256, :256], pixels[:, 128:, 128:384]]) / 255
    preset = torchvision.models.Inception_V3_Weights.IMAGENET1K_V1.transforms()
    scale = torchvision.transforms.Normalize(preset.mean, preset.std)
    with torch.no_grad():
        expected = network.eval()(scale(F.interpolate(patches, 299, mode="bilinear")))
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        torch.testing.assert_close(patch_features(pixels, CPU), expected, atol=1e-4, rtol=1e-3)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("count", "size"), [(200, 16), (12, 64)])
@pytest.mark.filterwarnings("ignore:Matrix is")
def test_fid_follows_its_definition_also_with_fewer_patches_than_features(count, size):
    real, fake = features(count, size)
    x, y = real.double().numpy(), fake.double().numpy()
    a, b = np.cov(x.T), np.cov(y.T)
    spread = np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert fid(real, fake) == pytest.approx(np.sum((x.mean(0) - y.mean(0)) ** 2) + spread, rel=1e-5)
    assert 0 <= fid(real, real) < 1e-5


def test_kid_follows_its_definition_and_subsets_estimate_it_with_their_own_seed(monkeypatch, capfd):
    real, fake = features(200, 16)
    x, y = real.double().numpy(), fake.double().numpy()
    within = sum(polynomial_kernel(z)[~np.eye(200, dtype=bool)].mean() for z in (x, y))
    expected = within - 2 * polynomial_kernel(x, y).mean()
    assert kid(real, fake) == pytest.approx(expected)
    monkeypatch.setattr(sets, "KID_MAX_WHOLE", 100)
    monkeypatch.setattr(sets, "KID_SUBSET_SIZE", 100)
    state = np.random.get_state()
    assert kid(real, fake) == kid(real, fake) == pytest.approx(expected, rel=0.1)
    np.testing.assert_equal(np.random.get_state(), state)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("measure", [fid, kid])
def test_too_few_patches_or_broken_features_give_no_number(measure):
    real, fake = features(3, 2048)
    assert measure(real[:0], fake[:0]) is measure(real[:1], fake[:1]) is None
    assert measure(real, fake / 0) is None
    assert measure(real[:2], fake) is not None


def test_a_small_set_is_said_to_be_too_small():
    assert "192 patches" in set_problem("fid", 192) and "2048" in set_problem("fid", 2048)
    assert "below 0" in set_problem("kid", 192) and "there is no KID" in set_problem("kid", 1)
    assert set_problem("fid", 2049) is set_problem("kid", 1000) is None


@pytest.mark.parametrize("name", ["fid", "kid"])
def test_the_result_says_that_the_weights_are_not_the_usual_ones(name):
    found = describe(name)
    assert found["weights"] == "timm/inception_v3.tv_in1k, sha256 9c452c63a67fd03a"
    assert "not comparable with papers'" in found["note"] and WEIGHTS_VARIABLE in found["note"]


@pytest.mark.slow
def test_a_file_of_the_usual_architecture_is_run_as_the_library_does(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # keep the random weights, and fetch none
        patch.setattr(feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: 0)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        library = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for weight in library.parameters():
        weight *= 6**0.5 if weight.ndim == 4 else 1  # so that the image reaches the last layer
    torch.save(library.state_dict(), tmp_path / "random.pth")
    monkeypatch.setenv(WEIGHTS_VARIABLE, "random.pth")
    (expected,) = library(photo(256, 256)[None])
    assert expected.std() > 0.01
    torch.testing.assert_close(patch_features(photo(256, 256), CPU), expected, atol=1e-4, rtol=1e-3)
    found = describe("fid")
    assert found["weights"].startswith("random.pth, sha256") and "not comparable" in found["note"]


@pytest.mark.parametrize("content", [None, {"other": torch.zeros(1)}, torch.nn.ReLU()])
def test_a_wrong_weights_file_is_refused(content, monkeypatch):
    if content is not None:
        torch.save(content, "wrong.pth")
    monkeypatch.setenv(WEIGHTS_VARIABLE, "wrong.pth")
    with pytest.raises(InputError, match=f"{WEIGHTS_VARIABLE}: .*wrong.pth .*pt_inception"):
        patch_features(photo(256, 256), CPU)
