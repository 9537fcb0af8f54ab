"""Reads a Result from one of our result files.

The file may be someone else's. Nothing that it names is opened or imported here.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from compressai_runner.curves.result.exact import migrated
from compressai_runner.curves.result.image_sets import ImageSet, recognise
from compressai_runner.curves.result.measures import comparable, is_quality
from compressai_runner.curves.result.result import FORMAT_VERSION, RatePoint, Result, Row
from compressai_runner.support.errors import InputError, from_newer_release

MAX_BYTES = 256 * 2**20


class _Row(BaseModel):
    name: str
    width: int
    height: int
    point: int | None = None
    digest: str | None = None
    frames: list[dict[str, Any]] = []


class _Point(BaseModel):
    source: str | None = None
    device: str | None = None
    machine: str | None = None
    code: str | None = None
    edited_code: list[str] = []
    trained_on: list[str] = []
    config: dict[str, Any] | None = None
    complexity: dict[str, Any] | None = None


class _Data(BaseModel):
    fingerprint: str | None = None
    count: int | None = None
    path: str | None = None


class _Declared(BaseModel):
    unit: str
    better: Literal["higher", "lower"] | None


class _Samples(BaseModel, extra="forbid"):
    channels: int
    peak: int | tuple[float, float]


class _Network(BaseModel):
    network: str
    weights: str


class _Protocol(BaseModel):
    perceptual: dict[str, _Network] = {}
    samples: _Samples | None = None
    metrics: dict[str, _Declared] = {}


class _Ours(BaseModel):
    """The types in our files, which have CompressAI's format with further keys."""

    format_version: int
    notes: list[str] = []
    results: dict[str, Any]
    data: _Data = _Data()
    protocol: _Protocol = _Protocol()
    points: list[_Point] = []
    images: list[_Row] = []


def read_result(path: Path) -> Result:
    """Read one of our result files as a curve."""
    return our_result(read_json(path), path)


def read_json(path: Path) -> dict[str, Any]:
    """Return a result file's content, or {} if it is no mapping."""
    file = parse_json(file_content(path), path)
    return file if isinstance(file, dict) else {}


def file_content(path: Path) -> bytes:
    """Return the bytes of a file of curves, or raise InputError if it is too large for one."""
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise InputError(f"{path} is not a file of at most {MAX_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_json(content: bytes, path: Path) -> Any:
    """Parse a file of curves, and refuse a result that a newer release wrote."""
    try:
        file = json.loads(content, object_pairs_hook=_mapping)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a result file in JSON: {error}") from None
    version = file.get("format_version") if isinstance(file, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(from_newer_release(path))
    return file


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse two different lists or objects under one key.

    If two curves are pasted into one file, `json` would silently keep the second.
    """
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if isinstance(value, list | dict) and value != mapping[key]:
                raise ValueError(f"`{key}` is there twice. Keep one.")
    return mapping


def our_result(file: dict[str, Any], path: Path) -> Result:
    """Check the content of a result file, and return it as a curve."""
    try:
        ours = _Ours.model_validate(file)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {key}: {first['msg']}.") from None
    scores = _scores(ours.results, path)
    rows: dict[int, list[Row]] = {number: [] for number in range(len(scores))}
    seen: Counter[str] = Counter()
    for row, whole in zip(ours.images, file.get("images", []), strict=True):
        number = seen[row.name] if row.point is None else row.point
        if number not in rows:
            raise InputError(f"{path} is damaged: {row.name} has a row for a point that is absent.")
        rows[number].append({key: value for key, value in whole.items() if key != "point"})
        seen[row.name] += 1
    settings = file["points"] if len(ours.points) == len(scores) else [{}] * len(scores)
    points = tuple(map(migrated, map(RatePoint, scores, rows.values(), settings)))
    protocol = file.get("protocol", {})
    rate = "estimate" if protocol.get("rate") == "estimate" else "file"
    images = recognise(ImageSet(**ours.data.model_dump()), rows[0])
    name = str(file.get("name") or path.stem).encode(errors="backslashreplace").decode()
    return Result(name, str(path), points, images, rate, protocol, notes=tuple(ours.notes))


def _scores(results: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """Turn the lists under `results` into a mapping for each point."""
    lists = {key: value if type(value) is list else [value] for key, value in results.items()}
    count = len(lists.get("bpp", ()))
    for key, values in lists.items():
        if values and len(values) != count:
            raise InputError(f"{path} has {count} values of `bpp`, but {len(values)} of `{key}`.")
    scores = [{key: values[n] for key, values in lists.items() if values} for n in range(count)]
    means = [comparable(point) for point in scores]
    if not (means and all(m.get("bpp", 0) > 0 and any(map(is_quality, m)) for m in means)):
        raise InputError(f"{path} is damaged: each point needs a `bpp` above 0, and a quality.")
    return scores
