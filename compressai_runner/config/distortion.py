"""The key `task.distortion`: one term's name, or a mapping of weights, and the scale of each."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from compressai_runner.support.errors import InputError, suggest

KEY = "task.distortion"
#: The squared errors of the planes of BT.709's YCbCr, in full range and at full size.
PLANES = ("mse-y", "mse-u", "mse-v")
#: What each term is multiplied by, so that one lambda gives rates of the same order with any.
#: That of MS-SSIM is the ratio of CompressAI's two lambdas for its quality 4.
SCALES = {"mse": 255**2, "ms-ssim": 1280, "lpips": 500, "dists": 500} | dict.fromkeys(
    PLANES, 255**2
)
#: The entry among the weights that says on whose scale lambda is, where the terms would mislead.
SCALE = "scale"
#: CompressAI's least and largest lambda on each scale, and a value that lies between the scales.
USUAL_LAMBDAS = {"mse": (0.0018, 0.18), "ms-ssim": (2.4, 220)}
_BETWEEN_SCALES = 0.5
_AS_WEIGHTS = "Write a sum as weights, such as {mse: 1, lpips: 0.5}."


def _spelt(name: Any) -> str:
    text = str(name).strip().lower().replace("_", "-")
    return "ms-ssim" if text == "msssim" else text


def is_term(name: Any) -> bool:
    """Return whether `name` is a term's, in any of its spellings."""
    return _spelt(name) in SCALES


def is_respelt(name: Any, others: Iterable[Any]) -> bool:
    """Return whether `others` has the term `name` in another spelling."""
    return is_term(name) and any(o != name and _spelt(o) == _spelt(name) for o in others)


def weights_of(distortion: Any) -> dict[str, Any]:
    """Return each term's weight, without checking them. A plain name has the weight 1."""
    if not isinstance(distortion, Mapping):
        return {_spelt(distortion): 1}
    return {_spelt(name): weight for name, weight in distortion.items() if name != SCALE}


def lambda_scale(distortion: Any) -> str:
    """Return on whose scale lambda is. By default, on MS-SSIM's if that is a term and MSE not."""
    if isinstance(distortion, Mapping) and distortion.get(SCALE):
        return _spelt(distortion[SCALE])
    terms = [name for name, weight in weights_of(distortion).items() if weight is not None]
    return "ms-ssim" if "ms-ssim" in terms and not {"mse", *PLANES} & {*terms} else "mse"


def scale_of(lmbda: float) -> str:
    """Return the scale that a lambda's size points to."""
    return "ms-ssim" if lmbda > _BETWEEN_SCALES else "mse"


def fitting(distortion: Any, lmbda: Any) -> Any:
    """Drop a `scale` if lambda and the minimised terms have both moved to the other one."""
    if not (isinstance(distortion, dict) and isinstance(lmbda, int | float)):
        return distortion
    minimised = {name: weight for name, weight in weights_of(distortion).items() if weight}
    if lambda_scale(minimised) == scale_of(lmbda) == lambda_scale(weights_of(distortion)):
        return {name: weight for name, weight in distortion.items() if name != SCALE}
    return distortion


def lambda_unit(distortion: Any) -> float:
    """Return what the scaled terms are divided by, to bring them to the scale of lambda."""
    return SCALES["ms-ssim"] if lambda_scale(distortion) == "ms-ssim" else 1


def checked(distortion: Any) -> str | dict[str, Any]:
    """Check a distortion, and spell it in one way: a single term of weight 1 is its name."""
    if not isinstance(distortion, str | Mapping):
        raise InputError("expected a name, or weights such as {mse: 1, lpips: 0.5}.", KEY)
    weights = weights_of(distortion)
    for name, weight in weights.items():
        key = KEY if isinstance(distortion, str) else f"{KEY}.{name}"
        if name not in SCALES:
            is_sum = re.search(r"[+,]", name)
            cure = _AS_WEIGHTS if is_sum else suggest(name, SCALES)
            raise InputError(f"there is no distortion '{name}'. {cure}", key)
        is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
        if not (is_number and 0 <= weight < math.inf):
            raise InputError(f"expected a weight of 0 or more, got {weight!r}.", key)
    if isinstance(distortion, Mapping) and len(weights) < len(distortion.keys() - {SCALE}):
        raise InputError("it has one term in two spellings. Keep one.", KEY)
    if not any(weights.values()):
        raise InputError("give at least one term a weight above 0.", KEY)
    if (scale := lambda_scale(distortion)) not in USUAL_LAMBDAS:
        raise InputError(f"expected mse or ms-ssim, got {scale!r}.", f"{KEY}.{SCALE}")
    if scale != lambda_scale(weights):
        return weights | {SCALE: scale}
    return next(iter(weights)) if list(weights.values()) == [1] else weights


Distortion = Annotated[str | dict[str, float | str], BeforeValidator(checked)]
