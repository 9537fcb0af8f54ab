"""FID and KID, which compare the features of all of a set's original and decoded patches."""

import torch
from torch import Tensor

from compressai_runner.perceptual import inception, weights
from compressai_runner.perceptual.inception import FEATURES, INCEPTION, PATCH
from compressai_runner.support.extras import import_extra

#: KID is usually the mean over this many random subsets, each of this many patches.
KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
#: Up to this many patches it is computed once from all, which gives that mean without its noise.
KID_MAX_WHOLE = 5000
_USUAL_HASH = "6726825d"  # how the SHA-256 starts, as in the file's name


def fid(real: Tensor, fake: Tensor) -> float | None:
    """Compute the Fréchet Inception distance with torch-fidelity, in float64.

    Args:
        real: The originals' features, of (patches, 2048).
        fake: The decoded images' features.

    Returns:
        The distance, or None if either has fewer than two patches or is not finite.
    """
    if not _are_usable(real, fake):
        return None
    library = import_extra("perceptual", "fid", module="torch_fidelity.metric_fid")
    both = torch.cat([real, fake]).detach().cpu().double()
    if len(both) < both.shape[1]:
        # FID does not change under rotation. In a basis of the space that the patches span, the
        # covariances are smaller, and a small set takes milliseconds instead of seconds.
        both = torch.linalg.qr(both.T, mode="r").R.T
    moments = map(library.fid_features_to_statistics, both.split([len(real), len(fake)]))
    found = library.fid_statistics_to_metric(*moments, verbose=False)
    return max(0.0, found[library.KEY_METRIC_FID])  # rounding can take equal sets below 0


def kid(real: Tensor, fake: Tensor) -> float | None:
    """Compute the kernel Inception distance with torch-fidelity, in float64 and with a fixed seed.

    Args:
        real: The originals' features, of (patches, 2048).
        fake: The decoded images' features.

    Returns:
        The distance, which can be negative, or None if either has fewer than two patches or is not
        finite.
    """
    if not _are_usable(real, fake):
        return None
    library = import_extra("perceptual", "kid", module="torch_fidelity.metric_kid")
    count, is_whole = min(len(real), len(fake)), len(real) == len(fake) <= KID_MAX_WHOLE
    found = library.kid_features_to_metric(
        real.detach().double(),
        fake.detach().double(),
        kid_subsets=1 if is_whole else KID_SUBSETS,
        kid_subset_size=count if is_whole else min(count, KID_SUBSET_SIZE),
        rng_seed=2020,
        verbose=False,
    )
    return found[library.KEY_METRIC_KID_MEAN]


def describe(name: str) -> dict[str, str]:
    """Say which library, network and weights compute `fid` or `kid`, for result files.

    Raises:
        InputError: If the packages or the weights are missing.
    """
    library, file = weights.library_version("torch-fidelity", name), inception.users_weights()
    digest = weights.short_hash(file or weights.find(INCEPTION, name))
    grids = f"in a grid and in a second one shifted by {PATCH // 2}"
    found = {
        "library": library,
        "network": f"Inception-v3 of {'TensorFlow' if file else 'torchvision'}, 2048 features",
        "weights": f"{file.name if file else INCEPTION}, sha256 {digest}",
        "protocol": f"over {PATCH}x{PATCH} patches, {grids}",
    }
    if name == "kid":
        found["protocol"] += (
            f"; from all at once up to {KID_MAX_WHOLE}, and else the mean over "
            f"{KID_SUBSETS} seeded subsets of {KID_SUBSET_SIZE}"
        )
    if not (file and digest.startswith(_USUAL_HASH)):
        found["note"] = (
            f"These are not the usual Inception weights, so this {name.upper()} is not comparable "
            f"with papers'. For theirs, set {inception.WEIGHTS_VARIABLE} to the path of "
            f"{inception.USUAL_FILE}."
        )
    return found


def set_problem(name: str, patch_count: int) -> str | None:
    """Say why a set is too small for `fid` or `kid`, or return None if it is large enough."""
    patches = "1 patch" if patch_count == 1 else f"{patch_count} patches"
    has = f"the set has {patches} of {PATCH}x{PATCH} pixels"
    if patch_count < 2:
        return f"there is no {name.upper()}: {has}, and it needs two or more"
    if name == "fid" and patch_count <= FEATURES:
        return (
            f"FID is unreliable: {has}, and a covariance of {FEATURES} features needs more than "
            f"{FEATURES}. Compare it only on this same set, or use a larger one"
        )
    if name == "kid" and patch_count < KID_SUBSET_SIZE:
        return (
            f"KID is unreliable: {has}, and it usually draws {KID_SUBSET_SIZE} at a time. With so "
            "few, each patch's likeness to its own original lowers it, even below 0. Compare it "
            "only on this same set, or use a larger one"
        )
    return None


def _are_usable(*sets: Tensor) -> bool:
    return all(len(features) > 1 and features.isfinite().all() for features in sets)
