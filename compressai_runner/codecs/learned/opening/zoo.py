"""Finds CompressAI's pretrained models in torch's hub cache, and downloads missing ones."""

import hashlib
from pathlib import Path

import torch

from compressai_runner.support.errors import InputError, suggest


def urls_of(name: str, metric: str) -> dict[int, str] | str:
    """Return the addresses of a model's files by quality, or a variable-rate model's only one."""
    from compressai.zoo import image, image_vbr, video

    model_urls = image.model_urls | image_vbr.model_urls | video.model_urls
    if name not in model_urls:
        raise InputError(f"the zoo has no '{name}'. {suggest(name, model_urls)}")
    if metric not in model_urls[name]:
        raise InputError(f"the zoo has no metric '{metric}'. {suggest(metric, model_urls[name])}")
    return model_urls[name][metric]


def fetch(url: str) -> Path:
    """Return the file in the cache, once its SHA-256 is seen to start as its name says.

    Unlike CompressAI's loader, this leaves unpickling to our safe reader.
    """
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    named = torch.hub.HASH_REGEX.search(file.name)
    prefix = named[1] if named else ""
    if file.exists():
        if not hashlib.sha256(file.read_bytes()).hexdigest().startswith(prefix):
            raise InputError(
                f"{file} is damaged, or is not the zoo's: its SHA-256 does not start with "
                f"{prefix}. Delete it to download it again, or name it as ARCHITECTURE:FILE."
            )
        return file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(file), hash_prefix=prefix or None)
    except (OSError, RuntimeError) as error:  # the latter is for a wrong hash
        raise InputError(
            f"cannot download {url}: {error}. Fetch it elsewhere, and put it in {file.parent}."
        ) from None
    return file
