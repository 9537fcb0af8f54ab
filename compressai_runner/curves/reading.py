"""Reads a curve from JSON: our result files, CompressAI's, and those in papers' repositories.

The file is someone else's data. Nothing that it names is opened or imported here.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from compressai_runner.curves.result import Curve, RatePoint, axis_of, is_quality, standard_name
from compressai_runner.curves.result_file import MAX_DB, read_result
from compressai_runner.curves.sets import Images, recognise, set_named_in
from compressai_runner.support.errors import InputError

MAX_POINTS = 10_000


class _Row(BaseModel):
    model_config = ConfigDict(extra="allow")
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
    codec: Any = None
    quality: Any = None
    level: Any = None

    @model_validator(mode="after")
    def _name_classical_source(self) -> "_Point":
        """A run's JPEG and WebP curves give only their settings."""
        if self.source is None and self.codec in ("JPEG", "WebP"):
            self.source = f"{self.codec}:{self.quality}"
        return self


class _Data(BaseModel):
    fingerprint: str | None = None
    count: int | None = None
    path: str | None = None


class _Ours(BaseModel):
    """What our files add to CompressAI's format."""

    format_version: int
    data: _Data = _Data()
    protocol: dict[str, Any] = {}
    points: list[_Point] = []
    images: list[_Row] = []


def read_curve(path: Path, published: Mapping[str, str]) -> Curve:
    """`published` gives the standard set for the `figures_digest` of well-known curves."""
    file = read_result(path)
    means = points_of(file.get("results", file), str(path))
    name = str(file.get("name") or path.stem).encode(errors="backslashreplace").decode()
    if "format_version" in file:
        return _our_curve(file, name, path, means)
    meta = file["meta"] if isinstance(file.get("meta"), dict) else {}
    clues = {
        "published": published.get(figures_digest(means)),
        "file": set_named_in(str(meta.get("dataset", file.get("dataset")))),
        "path": set_named_in(path.stem) or set_named_in(path.absolute().parent.name),
    }
    images = next((Images(found, how) for how, found in clues.items() if found), Images())
    # CompressAI's eval_model says `Inference (ans)` or `Inference (entropy estimation)`.
    about = str(file.get("description")).lower()
    rate = "estimate" if "estimat" in about else "payload" if "(ans)" in about else "unstated"
    return Curve(name, str(path), tuple(map(RatePoint, means)), images, rate)


def figures_digest(means: Sequence[Mapping[str, float]]) -> str:
    """Identifies a curve by its rates, whatever its file is called."""
    rates = sorted(point.get("bpp") or point["bitrate"] for point in means)
    return hashlib.sha256(" ".join(f"{rate:.6g}" for rate in rates).encode()).hexdigest()[:12]


def points_of(results: Any, where: str) -> list[dict[str, float]]:
    """CompressAI's lists as one mapping for each rate point, in our spelling."""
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
    means = [_measures({k: v[n] for k, v in columns.items() if v}) for n in range(count)]
    if not all(point.get(rate, 0) > 0 for point in means):
        raise InputError(f"{where}: every `{rate}` must be a number above 0.")
    if not any(is_quality(name) for point in means for name in point):
        raise InputError(f"{where} has no measure of quality. Add a list such as `psnr-rgb`.")
    return means


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {k: float(v) for k, v in values.items() if type(v) in (int, float) and abs(v) < 1e100}


def _measures(values: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers, with MS-SSIM also in dB. No raw MS-SSIM is above 1: that one is in dB."""
    found = {standard_name(key): value for key, value in _numbers(values).items()}
    for name, value in list(found.items()):
        if (axis := axis_of(name)) == name:
            continue
        if value > 1.001:
            found.setdefault(axis, found.pop(name))
        else:
            found.setdefault(axis, -10 * math.log10(1 - value) if value < 1 else MAX_DB)
    return found


def _our_curve(file: dict[str, Any], name: str, path: Path, means: list[dict[str, float]]) -> Curve:
    try:
        ours = _Ours.model_validate(file)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {key}: {first['msg']}.") from None
    rows: dict[int, dict[str, dict[str, Any]]] = {number: {} for number in range(len(means))}
    seen: Counter[Any] = Counter()
    for row in ours.images:
        number = seen[row.name] if row.point is None else row.point
        if number not in rows:
            raise InputError(f"{path} is damaged: {row.name} has a row for a point that is absent.")
        image = row.digest or row.name
        facts = row.model_dump(include={"name", "width", "height", "digest"})
        if row.frames:
            facts["frames"] = [_numbers(frame) for frame in row.frames]
        rows[number][f"{image}/{seen[number, image]}"] = _measures(row.model_extra or {}) | facts
        seen.update([row.name, (number, image)])  # a set may hold one picture twice
    settings = ours.points if len(ours.points) == len(means) else [_Point()] * len(means)
    points = tuple(
        RatePoint(
            means[n],
            rows[n],
            _numbers(s.complexity or {}),
            s.config,
            s.device,
            s.source,
            s.level if type(s.level) is int else None,
        )
        for n, s in enumerate(settings)
    )
    video = ours.protocol["video"] if isinstance(ours.protocol.get("video"), dict) else {}
    images = recognise(Images(**ours.data.model_dump()), list(rows[0].values()))
    rate = "estimate" if ours.protocol.get("rate") == "estimate" else "file"
    return Curve(name, str(path), points, images, rate, video=video)
