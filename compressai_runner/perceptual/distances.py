"""LPIPS and DISTS as frozen modules, for losses and for scores.

The networks, their heads and their arithmetic are those of the `lpips` and `DISTS-pytorch`
packages. Only VGG-16's weights are fetched differently.
"""

import inspect
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from compressai_runner.perceptual import weights
from compressai_runner.support import rng
from compressai_runner.support.extras import import_extra
from compressai_runner.support.patching import patched

NAMES = ("lpips", "dists")
#: timm's copy of torchvision's ImageNet weights.
VGG = "timm/vgg16.tv_in1k"
#: The shortest side that they take, since VGG-16 halves an image four times.
MIN_SIDE = 16

#: VGG-16's convolutions, by file and device. All losses and scores share them.
_vggs: dict[tuple[Path, torch.device], nn.Module] = {}


class Distance(nn.Module):
    """A frozen perceptual distance. It is 0 for equal images, and lower is better."""

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.network = network
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Distance":
        """Stay in eval mode, since LPIPS's heads have dropout."""
        return super().train(False)

    def forward(self, x_hat: Tensor, x: Tensor) -> Tensor:
        """Return the N distances between two batches of RGB in 0..1, each of (N, 3, H, W).

        It computes in float32 under autocast too. DISTS squares its features, which overflows
        float16, and subtracts nearly equal means, for which bfloat16 has too few digits.
        """
        with torch.autocast(x.device.type, enabled=False):
            if self.name == "lpips":
                return self.network(x_hat.float(), x.float(), normalize=True).reshape(-1)
            return self.network(x_hat.float(), x.float(), require_grad=True).reshape(-1)


def load_distance(name: str, device: torch.device) -> Distance:
    """Build a frozen LPIPS or DISTS, without changing the global random state.

    Args:
        name: One of `NAMES`.
        device: Where it is to run.

    Returns:
        A module that takes `(x_hat, x)`, and returns a differentiable distance for each image.

    Raises:
        InputError: If the packages or the weights are missing.
    """
    # A loss could not use layers that a score had built in inference mode.
    with rng.preserved(torch.device("cpu")), torch.inference_mode(False):
        network = _lpips(device) if name == "lpips" else _dists(device)
        return Distance(name, network).to(device)


def describe(name: str) -> dict[str, str]:
    """Say which library, network and weights compute `lpips` or `dists`, for result files.

    Raises:
        InputError: If the packages or the weights are missing.
    """
    package, head = ("lpips", "LPIPS v0.1") if name == "lpips" else ("DISTS-pytorch", "DISTS")
    found = {
        "library": weights.library_version(package, name),
        "network": f"VGG-16, with the package's {head} head",
        "weights": f"{VGG}, sha256 {weights.short_hash(weights.find(VGG, name))}",
        "protocol": "of 8-bit RGB at its full size, in float32",
    }
    if name == "lpips":
        found["note"] = (
            "This is LPIPS with VGG. Many papers give that with AlexNet, which is lower."
        )
    return found


def _lpips(device: torch.device) -> nn.Module:
    library = import_extra("perceptual", "lpips", module="lpips")
    with patched(library.pretrained_networks, "tv", _vgg_models("lpips", device)):
        network = library.LPIPS(net="vgg", version="0.1", pretrained=False, verbose=False)
    heads = _shipped(library.LPIPS, "weights/v0.1/vgg.pth")
    for index, head in enumerate(network.lins):
        head.load_state_dict({"model.1.weight": heads[f"lin{index}.model.1.weight"]})
    return network


def _dists(device: torch.device) -> nn.Module:
    library = import_extra("perceptual", "dists", module="DISTS_pytorch")
    with patched(library.DISTS_pt, "models", _vgg_models("dists", device)):
        # It would look for its head in sys.prefix, which fails after `pip install --user`.
        network = library.DISTS(load_weights=False)
    head = _shipped(library.DISTS, "weights.pt")
    network.alpha.data, network.beta.data = head["alpha"].detach(), head["beta"].detach()
    return network


def _shipped(network: type, file: str) -> dict[str, Tensor]:
    """Read the weights that a package keeps beside a network's source."""
    path = Path(inspect.getfile(network)).parent / file
    return torch.load(path, map_location="cpu", weights_only=True)


def _vgg_models(what: str, device: torch.device) -> SimpleNamespace:
    """Return a stand-in for `torchvision.models`, whose `vgg16` has only its convolutions.

    Both libraries would download the weights from torchvision's host, and build a classifier of
    500 MB that they do not use.
    """
    from torchvision.models import vgg

    key = weights.find(VGG, what), torch.empty(0, device=device).device  # `cuda` gets its number
    if key not in _vggs:
        features = vgg.make_layers(vgg.cfgs["D"])
        features.load_state_dict(weights.read(VGG, what, prefix="features."))
        _vggs[key] = features.to(device)
    return SimpleNamespace(vgg16=lambda **_: SimpleNamespace(features=_vggs[key]))
