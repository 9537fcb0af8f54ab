"""Finds CompressAI's pretrained models in torch's hub cache, and downloads missing ones."""

from collections.abc import Sequence
from pathlib import Path

import torch

from compressai_runner.support.errors import InputError, suggest


def zoo_files(name: str, qualities: Sequence[float], metric: str) -> dict[int, Path]:
    """Return a zoo model's checkpoint files by quality, downloading those that are missing.

    No qualities means all. Unlike CompressAI's loader, this leaves unpickling to our safe reader.
    """
    from compressai.zoo import image, video

    model_urls = image.model_urls | video.model_urls
    if name not in model_urls:
        raise InputError(f"the zoo has no '{name}'. {suggest(name, model_urls)}")
    if metric not in model_urls[name]:
        raise InputError(f"the zoo has no metric '{metric}'. {suggest(metric, model_urls[name])}")
    urls = model_urls[name][metric]
    if unknown := [quality for quality in qualities if quality not in urls]:
        raise InputError(f"{name} has the qualities {min(urls)} to {max(urls)}, not {unknown[0]}.")
    return {int(quality): _fetch(urls[quality]) for quality in qualities or urls}


def _fetch(url: str) -> Path:
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not file.exists():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(file))
        except OSError as error:
            raise InputError(
                f"cannot download {url}: {error}. Fetch it elsewhere, and put it in {file.parent}."
            ) from None
    return file
