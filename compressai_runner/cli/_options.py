"""The options that several commands share."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from compressai_runner.support.startup import TORCH_VARIABLES
from compressai_runner.user_code.importing import import_object, search_in


def positive(text: str) -> int:
    """Parse a whole number from 1 up, as an argparse `type`."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not '{text}'")
    return int(text)


# By flag, the arguments of `add_argument`.
_SHARED: dict[str, dict[str, Any]] = {
    "root": {"nargs": "?", "default": "runs", "help": "the runs' folder (default: runs)"},
    "--dry-run": {
        "action": "store_true",
        "default": None,  # so that DRY_RUN decides
        "help": "try a few small steps, in a folder of their own",
    },
    "--force": {"action": "store_true", "help": "replace an output, whatever it holds"},
    "--method": {"default": "pchip", "help": "pchip (default), akima or cubic"},
    "--columns": {
        "action": "append",
        "metavar": "[FILE:]NAMES",
        "help": "what a table's columns hold, as in qp,bpp,psnr or bitrate=bpp; can be repeated",
    },
    "--rising-part": {
        "action": "store_true",
        "help": "leave out points that are no better than one with fewer bits",
    },
    "--across-protocols": {
        "action": "store_true",
        "help": "compare video curves of other intra periods, frames, chroma or reset periods",
    },
    "--model": {
        "metavar": "NAME",
        "help": "the architecture of a bare checkpoint, or your own module.Class or file.py:Class",
    },
    "--import": {
        "dest": "imports",
        "action": "append",
        "metavar": "MODULE",
        "help": "a module or file that registers your models, metrics or codecs; can be repeated",
    },
    "--pad-multiple": {"type": positive, "metavar": "N", "help": "default: the run's, or else 64"},
    "--pad-min": {
        "type": positive,
        "metavar": "N",
        "help": "the least padded side (default: found)",
    },
    "--pad-side": {"metavar": "SIDE", "help": "centre (default) or bottom-right"},
    "--pad-mode": {"metavar": "MODE", "help": "zeros, edge or reflect; default: a run's own"},
    "--channels": {
        "type": positive,
        "metavar": "N",
        "help": "the bands of images that are not RGB",
    },
    "--peak": {
        "metavar": "PEAK",
        "help": "their largest sample, as 4095, or a range, as -2000,3000 or 0.0,1.0",
    },
    "--task": {"metavar": "KEYS", "help": "a config's task keys, as in '{compress: {fast: true}}'"},
    "--weights-key": {"metavar": "KEY", "help": "which of a checkpoint's sets of weights, as ema"},
    "--weights-skip": {
        "action": "append",
        "metavar": "NAME",
        "help": "a module or glob in a checkpoint that the model lacks; can be repeated",
    },
    "--run-code": {"action": "store_true", "help": "run the code in a bundle, if you trust it"},
    "--edited-code": {
        "action": "store_true",
        "help": "take a model's code as it is now, although it was edited after training",
    },
    "--device": {"default": "auto", "help": "auto (default), cpu, cuda or cuda:N"},
    "--coder": {
        "metavar": "NAME",
        "help": "portable (the default of encode), fast (that of evaluate), or the model's own",
    },
    "--search": {
        "type": positive,
        "metavar": "STEPS",
        "help": "optimise each image's latents for the model's loss; try 30",
    },
    "--lmbda": {
        "type": lambda text: text.split(","),
        "metavar": "A,B",
        "help": "the search's lambda, one for each rate point (default: the run's)",
    },
    "--distortion": {
        "metavar": "NAME",
        "help": "and its distortion, as ms-ssim or '{mse: 1, lpips: 0.5}' (default: the run's)",
    },
    "--frames": {"type": positive, "metavar": "N", "help": "of each clip (default: all)"},
    "--intra-period": {"type": int, "metavar": "N", "help": "default: 0, for the first frame only"},
    "--reset-period": {"type": int, "metavar": "N", "help": "of a model's state (default: never)"},
    "--chroma": {"metavar": "FILTER", "help": "to enlarge it: bicubic (default) or nearest"},
    "--matrix": {"help": "bt709, bt601, bt2020, or auto (default): as stated, else bt709"},
    "--colour-range": {
        "metavar": "RANGE",
        "help": "full, limited, or auto (default): as each clip states, else full",
    },
}
SEARCH_FLAGS = ("--search", "--lmbda", "--distortion")
VIDEO_FLAGS = (
    "--frames",
    "--intra-period",
    "--reset-period",
    "--matrix",
    "--colour-range",
    "--chroma",
)


#: The options of a command that opens a run, a checkpoint or a bundle.
SOURCE_FLAGS = (
    *("--model", "--import", "--pad-multiple", "--pad-min", "--pad-side", "--pad-mode"),
    *("--channels", "--peak", "--task", "--weights-key", "--weights-skip", "--run-code"),
    "--edited-code",
)


def add_shared(parser: argparse._ActionsContainer, *flags: str) -> None:
    """Add the shared options with these flags to a command's parser."""
    for flag in flags:
        parser.add_argument(flag, **_SHARED[flag])
    if "--peak" in flags:  # or `--peak -2000,3000` would be taken for two flags
        parser._negative_number_matcher = re.compile(r"-\.?\d")  # noqa: SLF001  # argparse's


def after_imports(arguments: argparse.Namespace) -> dict[str, Any]:
    """Import what `--import` names. Return the other options, as arguments for Python."""
    os.environ.update(TORCH_VARIABLES | os.environ)
    options = dict(vars(arguments))
    for module in options.pop("imports") or ():
        search_in(Path.cwd())
        import_object(module, "--import")
    return options
