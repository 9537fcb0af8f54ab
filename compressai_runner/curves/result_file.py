"""Reads a Result from JSON: our result files, CompressAI's, and those in papers' repositories.

The file is someone else's data. Nothing that it names is opened or imported here.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from compressai_runner.curves.image_sets import ImageSet, recognise
from compressai_runner.curves.measures import comparable, is_quality, standard_name
from compressai_runner.curves.result import FORMAT_VERSION, RatePoint, Result, Row
from compressai_runner.curves.sets import set_named_in
from compressai_runner.support.errors import InputError, from_newer_release

MAX_BYTES = 256 * 2**20
MAX_POINTS = 10_000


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
    config: dict[str, Any] | None = None
    complexity: dict[str, Any] | None = None


class _Data(BaseModel):
    fingerprint: str | None = None
    count: int | None = None
    path: str | None = None


class _Declared(BaseModel):
    unit: str
    better: Literal["higher", "lower"] | None


class _Protocol(BaseModel):
    metrics: dict[str, _Declared] = {}


class _Ours(BaseModel):
    """The types of what our files add to CompressAI's format."""

    format_version: int
    data: _Data = _Data()
    protocol: _Protocol = _Protocol()
    points: list[_Point] = []
    images: list[_Row] = []


def read_result(path: Path, published: Mapping[str, str] = {}) -> Result:
    """Read a result file as a curve.

    `published` gives the data set of each well-known curve, by its `figures_digest`.
    """
    file = read_json(path)
    means = points_of(file.get("results", file), str(path))
    name = str(file.get("name") or path.stem).encode(errors="backslashreplace").decode()
    if "format_version" in file:
        return _our_result(file, name, path, means)
    meta = file["meta"] if isinstance(file.get("meta"), dict) else {}
    clues = {
        "published": published.get(figures_digest(means)),
        "file": set_named_in(str(meta.get("dataset", file.get("dataset")))),
        "path": set_named_in(path.stem) or set_named_in(path.absolute().parent.name),
    }
    images = next((ImageSet(found, how) for how, found in clues.items() if found), ImageSet())
    # CompressAI's eval_model says `Inference (ans)` or `Inference (entropy estimation)`.
    about = str(file.get("description")).lower()
    rate = "estimate" if "estimat" in about else "payload" if "(ans)" in about else "unstated"
    return Result(name, str(path), tuple(map(RatePoint, means)), images, rate)


def read_json(path: Path) -> dict[str, Any]:
    """Return a result file's content with its top keys in lower case, or {} if it is no mapping."""
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise InputError(f"{path} is not a file of at most {MAX_BYTES:,} bytes.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        file = json.loads(content, object_pairs_hook=_mapping)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a result file in JSON: {error}") from None
    result = {key.lower(): value for key, value in file.items()} if isinstance(file, dict) else {}
    if type(result.get("format_version")) is int and result["format_version"] > FORMAT_VERSION:
        raise InputError(from_newer_release(path))
    return result


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse two different lists or objects under one key.

    If two curves are pasted into one file, `json` would silently keep the second.
    """
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        for key, value in pairs:
            if counts[key] > 1 and isinstance(value, list | dict) and value != mapping[key]:
                raise ValueError(f"`{key}` is there twice. Keep one.")
    return mapping


def figures_digest(means: Sequence[Mapping[str, float]]) -> str:
    """Return a digest of a curve's rates, which identifies it whatever its file is called."""
    rates = sorted(point.get("bpp") or point["bitrate"] for point in means)
    return hashlib.sha256(" ".join(f"{rate:.6g}" for rate in rates).encode()).hexdigest()[:12]


def points_of(results: Any, where: str) -> list[dict[str, float]]:
    """Check CompressAI's lists, and turn them into a mapping for each point, in our spelling."""
    columns: dict[str, list[Any]] = {}
    for key, value in results.items() if isinstance(results, dict) else ():
        name, values = standard_name(key), value if isinstance(value, list) else [value]
        vital = name in ("bpp", "bitrate") or name.startswith(("psnr", "ms-ssim"))
        odd = [v for v in values if v is not None and type(v) not in (int, float)]
        if odd and vital:
            raise InputError(
                f"{where}: `{key}` must hold plain numbers, without quotes, not {odd[0]!r:.40}."
            )
        if odd or not (vital or isinstance(value, list)):
            continue
        if columns.setdefault(name, values) is not values:
            raise InputError(f"{where} has two lists that mean `{name}`. Keep one.")
    rate = "bpp" if "bpp" in columns else "bitrate"
    if not 0 < len(columns.get(rate, ())) <= MAX_POINTS:
        raise InputError(
            f"{where} holds no curve of 1 to {MAX_POINTS:,} points. Expected "
            '{"results": {"bpp": [...], "psnr-rgb": [...]}}.'
        )
    count = len(columns[rate])
    for name, values in columns.items():
        if values and len(values) != count:
            raise InputError(
                f"{where} has {count} values of `{rate}`, but {len(values)} of `{name}`."
            )
    means = [comparable({k: v[n] for k, v in columns.items() if v}) for n in range(count)]
    if not all(point.get(rate, 0) > 0 for point in means):
        raise InputError(f"{where}: every `{rate}` must be a number above 0.")
    if not any(is_quality(name) for point in means for name in point):
        raise InputError(f"{where} has no measure of quality. Add a list such as `psnr-rgb`.")
    return means


def _our_result(file: dict[str, Any], name: str, path: Path, means: list[Any]) -> Result:
    try:
        ours = _Ours.model_validate(file)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {key}: {first['msg']}.") from None
    rows: dict[int, list[Row]] = {number: [] for number in range(len(means))}
    seen: Counter[str] = Counter()
    for row, whole in zip(ours.images, file.get("images", []), strict=True):
        number = seen[row.name] if row.point is None else row.point
        if number not in rows:
            raise InputError(f"{path} is damaged: {row.name} has a row for a point that is absent.")
        rows[number].append({key: value for key, value in whole.items() if key != "point"})
        seen[row.name] += 1
    lists = {
        k: v for k, v in file.get("results", {}).items() if type(v) is list and len(v) == len(rows)
    }
    scores = [{key: values[n] for key, values in lists.items()} or means[n] for n in rows]
    settings = file["points"] if len(ours.points) == len(means) else [{}] * len(means)
    points = tuple(map(RatePoint, scores, rows.values(), settings))
    protocol = file.get("protocol", {})
    rate = "estimate" if protocol.get("rate") == "estimate" else "file"
    images = recognise(ImageSet(**ours.data.model_dump()), rows[0])
    return Result(name, str(path), points, images, rate, protocol)
