"""Finds the pretrained networks' weights in Hugging Face's cache, and downloads missing ones."""

import contextlib
import functools
import hashlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra, installed_version, lacking

_FILE = "model.safetensors"


def find(repo: str, what: str) -> Path:
    """Return the path of a repo's weights. No host is contacted if they are in the cache.

    Args:
        repo: Its name on Hugging Face.
        what: The measure that needs them, for the error.

    Raises:
        InputError: If they are not in the cache, and cannot be downloaded.
    """
    hub = import_extra("perceptual", what, module="huggingface_hub")
    with contextlib.suppress(FileNotFoundError):
        return Path(hub.hf_hub_download(repo, _FILE, local_files_only=True))
    try:
        return Path(hub.hf_hub_download(repo, _FILE))
    except Exception as error:  # its releases use different HTTP clients, each with its own errors
        raise InputError(
            f"{what} needs the weights {repo} from Hugging Face. They are not in "
            f"{hub.constants.HF_HUB_CACHE}, and the download failed ({type(error).__name__}). "
            f"Run: hf download {repo} {_FILE}\n"
            "If this machine has no network, run that on one that has, with HF_HOME set to a "
            "folder. Copy the folder here, and set HF_HOME to it."
        ) from error


def library_version(package: str, what: str) -> str:
    """Return a package's name with its version, or raise InputError if it is not installed."""
    if not (version := installed_version(package)):
        raise InputError(lacking(what, "perceptual"))
    return f"{package} {version}"


@functools.cache
def short_hash(path: Path) -> str:
    """Return the first 16 digits of a file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]


def read(repo: str, what: str, prefix: str = "") -> dict[str, Tensor]:
    """Read those of a repo's tensors whose names start with `prefix`, and name them without it.

    Raises:
        InputError: If the file cannot be found or read.
    """
    path = find(repo, what)
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            # Copies, since the tensors are mapped from the file, at any alignment.
            return {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{what} cannot read its weights {path}: {error}. "
            f"Run: hf download {repo} {_FILE} --force-download"
        ) from error
