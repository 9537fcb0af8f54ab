"""Keeps apart what one inference loader's name has been used to score."""

import contextlib
import itertools
from typing import Any

from compressai_runner.curves.result.image_sets import fingerprint
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.data.loaders import folder_of, items_in
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import duplicate, slug, write_json


def logged_name(folder: RunFolder, name: str, loader: Any) -> str:
    """Return the name under which a loader is logged, and record it in the run's folder.

    The first set of images keeps the loader's own name, and others get one such as `infer@kodak`.
    """
    if not (hasattr(loader, "fingerprint") and hasattr(loader, "medium")):
        return name
    images, root = loader.fingerprint(), folder_of(loader)
    sets = dict(folder.record.get("image_sets", {}))
    for known in sets:
        if sets[known] == images and (known == name or known.startswith(f"{name}@")):
            return known
    if name not in sets and (earlier := _result(folder, name)):  # from before sets were recorded
        pixels = fingerprint(i.digest for i in items_in(loader, samples=loader.medium.samples))
        if pixels != earlier.images.fingerprint:
            sets[name] = earlier.images.fingerprint
    first = f"{name}@{(root and slug(without_values(str(root)).rpartition('/')[2])) or 'other'}"
    offers = itertools.chain([name, first], (f"{first}-{n}" for n in itertools.count(2)))
    chosen = next(offer for offer in offers if offer not in sets)
    folder.note(image_sets=sets | {chosen: images})
    return chosen


def write_result(folder: RunFolder, name: str, result: Result) -> None:
    """Write a loader's result. If the last one was of other images, it goes to `eval/earlier/`."""
    file, earlier = folder.result(name), _result(folder, name)
    if earlier and (images := earlier.images.fingerprint) != result.images.fingerprint:
        duplicate(file, folder.earlier_result(name, str(images)))
    write_json(file, result.as_json())


def _result(folder: RunFolder, name: str) -> Result | None:
    with contextlib.suppress(InputError):
        if folder.result(name).exists():
            return read_result(folder.result(name))
    return None
