"""Stores a bundle's content as a torch file or as safetensors, with small coding tables.

A Gaussian's tables take 0.8 MB, most of it zeros, and some models have them once for each slice.
They are compressed and never rebuilt, since another machine might round them differently.
"""

import base64
import io
import json
import lzma
import zipfile
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from compressai_runner.models.weights.state_dicts import is_cdf_table
from compressai_runner.store.checkpoint import is_safetensors, read_checkpoint
from compressai_runner.support.errors import InputError

_OF_INTRA = "intra/"
_FEW_BYTES, _MAX_TABLE_BYTES = 2**16, 2**30


def write(content: dict[str, Any], file: IO[bytes], name: Path) -> None:
    """Write what `Bundle.content` gave, in the format that the file's name stands for."""
    if is_safetensors(name):
        file.write(_as_safetensors(content))
    else:
        _write_torch(content, file)


def read(path: Path) -> dict[str, Any]:
    """Return a bundle's content, or whatever else a checkpoint holds."""
    content = read_checkpoint(path)
    if not is_safetensors(path):
        return content
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if "bundle_version" not in metadata:
        return content
    try:
        return _from_safetensors(content, metadata)
    except Exception:  # each of four formats has errors of its own
        raise InputError(f"{path} has no valid metadata. Export it again.") from None


def _write_torch(content: dict[str, Any], file: IO[bytes]) -> None:
    """Save equal tables once, and deflate their entries of the archive, as `torch.load` allows."""
    saved, tables = io.BytesIO(), dict[tuple[bytes, torch.Size], Tensor]()

    def with_shared_tables(bundle: dict[str, Any]) -> dict[str, Any]:
        weights = dict(bundle["state_dict"])
        for key, value in weights.items():
            if is_cdf_table(key) and value.nbytes > _FEW_BYTES:
                weights[key] = tables.setdefault((value.numpy().tobytes(), value.shape), value)
        intra = bundle["intra"] and with_shared_tables(bundle["intra"])
        return bundle | {"state_dict": weights, "intra": intra}

    torch.save(with_shared_tables(content), saved)
    with zipfile.ZipFile(saved) as plain, zipfile.ZipFile(file, "w") as small:
        contents = {data for data, _ in tables}
        alike = (each for each in plain.infolist() if each.file_size in map(len, contents))
        deflated = [each.filename for each in alike if plain.read(each) in contents]
        # They come last, so that `mmap=True` fails at the file's end, and cannot misread them.
        for name in sorted(plain.namelist(), key=deflated.__contains__):
            method = zipfile.ZIP_DEFLATED if name in deflated else zipfile.ZIP_STORED
            small.writestr(zipfile.ZipInfo(name), plain.read(name), method)


def _as_safetensors(content: dict[str, Any]) -> bytes:
    """Leave the tables' tensors empty, as before `update()`, and put them in the metadata."""
    weights, described = dict(content["state_dict"]), _described(content)
    if intra := content["intra"]:
        weights |= {_OF_INTRA + key: value for key, value in intra["state_dict"].items()}
        described["intra"] = _described(intra)
    weights = {key: value.contiguous() for key, value in weights.items()}
    tables = {key: value for key, value in weights.items() if is_cdf_table(key)}
    described["tables"] = base64.b64encode(lzma.compress(safetensors.torch.save(tables))).decode()
    metadata = {key: json.dumps(value) for key, value in described.items()}
    empty = {key: table.new_empty(0) for key, table in tables.items()}
    return safetensors.torch.save(weights | empty, metadata)


def _described(content: dict[str, Any]) -> dict[str, Any]:
    """Return all but the weights in JSON's types. The findings need Python's, and are left out."""
    left_out = "state_dict", "findings", "intra"
    described = {k: v for k, v in content.items() if k not in left_out and v is not None}
    if code := content["code"]:
        files = {path: each.decode("latin-1") for path, each in code["files"].items()}
        described["code"] = code | {"files": files}
    for key, value in described.items():
        if json.loads(json.dumps(value, default=repr, skipkeys=True)) != value:
            raise InputError(
                f"safetensors cannot hold this bundle's '{key}', which has a tuple, a key that is "
                "not text, or the like. Export it as a .bundle."
            )
    return described


def _from_safetensors(weights: dict[str, Tensor], metadata: dict[str, str]) -> dict[str, Any]:
    content = {key: json.loads(text) for key, text in metadata.items()}
    packed, unpacker = base64.b64decode(content.pop("tables")), lzma.LZMADecompressor()
    weights = weights | safetensors.torch.load(unpacker.decompress(packed, _MAX_TABLE_BYTES))
    of_intra = [key for key in weights if key.startswith(_OF_INTRA)]
    if intra := content.get("intra"):
        intra["state_dict"] = {key.removeprefix(_OF_INTRA): weights.pop(key) for key in of_intra}
    for each in filter(None, (content, intra)):
        if code := each.get("code"):
            code["files"] = {path: text.encode("latin-1") for path, text in code["files"].items()}
    return content | {"state_dict": weights}
