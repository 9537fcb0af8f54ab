"""Says which library, network and weights a perceptual measure comes from, for result files."""

import functools
import hashlib
from pathlib import Path

from compressai_runner.perceptual import inception, sets, vmaf
from compressai_runner.perceptual.weights import INCEPTION, VGG, weights_file
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.extras import installed_version, lacking

_PACKAGES = {
    "lpips": "lpips",
    "dists": "DISTS-pytorch",
    "fid": "torch-fidelity",
    "kid": "torch-fidelity",
}
_USUAL_HASH = "6726825d"  # how the SHA-256 starts, as in the file's name


def describe(name: str) -> dict[str, str]:
    """Describe how a measure is computed. It fetches missing weights, so it also checks the setup.

    Args:
        name: `lpips`, `dists`, `fid`, `kid` or `vmaf`.

    Returns:
        Its `library`, `network`, `weights` and `protocol`, and a `note` if the number is not the
        one that papers usually give.

    Raises:
        InputError: If the name is unknown, or the packages or the weights are missing.
    """
    if name == "vmaf":
        av = vmaf.require_libvmaf()
        return {
            "library": f"libvmaf in PyAV {av.__version__}, FFmpeg {av.ffmpeg_version_info}",
            "network": "a support vector regression on VIF, ADM and motion",
            "weights": vmaf.MODEL,
            "protocol": "of each frame's luma, at the clip's own size and bit depth",
        }
    if name not in _PACKAGES:
        known = [*_PACKAGES, "vmaf"]
        raise InputError(f"there is no perceptual measure '{name}'. {suggest(name, known)}")
    if not (version := installed_version(_PACKAGES[name])):
        raise InputError(lacking(name, "perceptual"))
    library = {"library": f"{_PACKAGES[name]} {version}"}
    return library | (_of_sets(name) if name in sets.SET_NAMES else _of_images(name))


def _of_images(name: str) -> dict[str, str]:
    head = "LPIPS v0.1" if name == "lpips" else "DISTS"
    found = {
        "network": f"VGG-16, with the package's {head} head",
        "weights": f"{VGG}, sha256 {_hash(weights_file(VGG, name))}",
        "protocol": "of 8-bit RGB at its full size, in float32",
    }
    if name == "lpips":
        found["note"] = (
            "This is LPIPS with VGG. Many papers give that with AlexNet, which is lower."
        )
    return found


def _of_sets(name: str) -> dict[str, str]:
    file, side = inception.users_weights(), inception.PATCH
    digest = _hash(file or weights_file(INCEPTION, name))
    protocol = f"over {side}x{side} patches, in a grid and in a second one shifted by {side // 2}"
    if name == "kid":
        protocol += (
            f"; from all at once up to {sets.KID_MAX_WHOLE}, and else the mean over "
            f"{sets.KID_SUBSETS} seeded subsets of {sets.KID_SUBSET_SIZE}"
        )
    found = {
        "network": f"Inception-v3 of {'TensorFlow' if file else 'torchvision'}, 2048 features",
        "weights": f"{file.name if file else INCEPTION}, sha256 {digest}",
        "protocol": protocol,
    }
    if not (file and digest.startswith(_USUAL_HASH)):
        found["note"] = (
            f"These are not the usual Inception weights, so this {name.upper()} is not comparable "
            f"with papers'. For theirs, set {inception.WEIGHTS_VARIABLE} to the path of "
            f"{inception.USUAL_FILE}."
        )
    return found


@functools.cache
def _hash(path: Path) -> str:
    """Return the first 16 digits of a file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]
