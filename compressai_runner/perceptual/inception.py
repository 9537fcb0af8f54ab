"""Cuts an image into patches, and computes the Inception-v3 features that FID and KID compare."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressai_runner.perceptual import weights
from compressai_runner.perceptual.scores import in_float32
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra
from compressai_runner.support.patching import patched

PATCH, FEATURES = 256, 2048
#: timm's copy of torchvision's ImageNet weights.
INCEPTION = "timm/inception_v3.tv_in1k"
#: The environment variable that names a file of the weights that papers use.
WEIGHTS_VARIABLE = "COMPRESSAI_RUNNER_FID_WEIGHTS"
USUAL_FILE = "pt_inception-2015-12-05-6726825d.pth"
_WHAT, _BATCH = "FID or KID", 8


def patch_corners(height: int, width: int) -> list[tuple[int, int]]:
    """Return the top and left of each patch: a grid, and then that grid shifted by half a patch.

    This is HiFiC's protocol, as NeuralCompression's `update_patch_fid` has it.
    """
    return [
        (top, left)
        for shift in (0, PATCH // 2)
        for top in range(shift, height - PATCH + 1, PATCH)
        for left in range(shift, width - PATCH + 1, PATCH)
    ]


def patch_features(pixels: Tensor, device: torch.device) -> Tensor:
    """Compute the features of an image's patches. The network is kept for later calls.

    Args:
        pixels: RGB, uint8 of (3, height, width) on the CPU.
        device: Where the network runs.

    Returns:
        float32 of (patches, 2048) on the CPU. It is empty if the image is smaller than a patch.

    Raises:
        InputError: If the packages or the weights are missing.
    """
    corners = patch_corners(*pixels.shape[1:])
    patches = [pixels[:, top : top + PATCH, left : left + PATCH] for top, left in corners]
    features = torch.empty(len(patches), FEATURES, dtype=torch.float32)
    for start in range(0, len(patches), _BATCH):
        network, batch = _network(users_weights(), device), slice(start, start + _BATCH)
        with in_float32(device):
            features[batch] = network(torch.stack(patches[batch]).to(device)).cpu()
    return features


def users_weights() -> Path | None:
    """Return the file that `WEIGHTS_VARIABLE` names, or None if it is not set.

    Raises:
        InputError: If there is no such file.
    """
    if not (given := os.environ.get(WEIGHTS_VARIABLE)):
        return None
    if not (path := Path(given).expanduser()).is_file():
        raise InputError(f"{given} is not a file. Name {USUAL_FILE}, or unset it", WEIGHTS_VARIABLE)
    return path.resolve()


@functools.cache
def _network(file: Path | None, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from a batch of uint8 patches to their features."""
    with rng.preserved(torch.device("cpu")):
        return _usual_network(file, device) if file else _torchvision_network(device)


def _torchvision_network(device: torch.device) -> Callable[[Tensor], Tensor]:
    from torchvision.models import Inception3

    network = Inception3(aux_logits=False, transform_input=False, init_weights=False)
    network.load_state_dict(weights.read(INCEPTION, _WHAT))
    network.fc = nn.Identity()
    network.to(device).eval()

    def features(patches: Tensor) -> Tensor:
        # The weights expect -1..1. torchvision takes ImageNet's scaling only to convert it to that.
        scaled = patches.float() / 127.5 - 1
        return network(F.interpolate(scaled, (299, 299), mode="bilinear", align_corners=False))

    return features


def _usual_network(file: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Build torch-fidelity's port of TensorFlow's network, which resizes and scales as that did."""
    library = import_extra(
        "perceptual", _WHAT, module="torch_fidelity.feature_extractor_inceptionv3"
    )
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
        # Given the path, the library would unpickle the file, which can run code.
        with patched(library, "load_state_dict_from_url", lambda *_, **__: state):
            network = library.FeatureExtractorInceptionV3("inception-v3-compat", [str(FEATURES)])
    except Exception as error:  # torch.load raises many kinds for a file that is not its own
        raise InputError(
            f"{file} does not hold the weights of {USUAL_FILE} ({type(error).__name__})",
            WEIGHTS_VARIABLE,
        ) from error
    network.to(device)
    return lambda patches: network(patches)[0]
