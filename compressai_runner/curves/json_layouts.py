"""Finds the curves in JSON of any usual layout, from CompressAI's lists to a list of points."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.curves.headings import IMAGE_NAME, Columns, heading_of
from compressai_runner.curves.numbers import is_number
from compressai_runner.curves.sheets import MAX_COLUMNS, MAX_POINTS, Column, Sheet
from compressai_runner.support.errors import InputError

_MAX_DEPTH = 6
# Keys that only say that figures follow.
_WRAPPERS = {"results", "result", "points", "data", "curves", "curve", "codecs", "metrics", "rd"}
_CONFIGS = ("config", "args", "params", "hparams")
_SETTING = re.compile(r".*\d.*|low|mid|medium|high", re.IGNORECASE)


class JsonReader:
    """Finds the sheets in the content of one JSON file."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path = path
        self.columns = columns

    def sheets(
        self, value: Any, keys: tuple[str, ...] = (), facts: Mapping[str, Any] = {}, name: str = ""
    ) -> Iterator[Sheet]:
        """Yield each sheet in `value`, named by the last `name` and the keys from there to it."""
        if len(keys) > _MAX_DEPTH or not isinstance(value, dict | list) or not value:
            return
        parts = value if isinstance(value, dict) else dict(enumerate(value, 1))
        if isinstance(value, dict):
            stated = {key.lower(): each for key, each in value.items()}
            facts, name = {**facts, **stated}, str(stated.get("name") or name)
            if own := [key for key in value if key.lower() == "results"]:  # CompressAI's
                parts = {key: value[key] for key in own}
        if found := self._columns(parts, isinstance(value, list)):
            is_by_row = isinstance(value, list) or not self._has_rate(parts)
            yield Sheet(found, name, " ".join(keys), (), dict(facts), is_by_row)
            return
        for key, part in parts.items():
            word = key if isinstance(key, str) and key.lower() not in _WRAPPERS else ""
            yield from self.sheets(part, (*keys, word), facts, f"{name} {word}".strip())

    def _columns(self, parts: Mapping[Any, Any], is_list: bool) -> list[Column]:
        """Return the columns of what is one sheet, or none if it is something else."""
        if not is_list and self._has_rate(parts):
            lists = {k: v if isinstance(v, list) else [v] for k, v in parts.items()}
            wanted = [key for key, value in parts.items() if isinstance(value, list)]
            if not any(self._kind(key) == "rate" for key in wanted):  # a single point
                wanted += [key for key in parts if self._is_measure(key) and key not in wanted]
            return [Column(self.columns.renamed(self.path, key), lists[key]) for key in wanted]
        if is_list and all(isinstance(row, list) and _are_numbers(row) for row in parts.values()):
            return self._pairs(list(parts.values()))
        points = {key: point for key, each in parts.items() if (point := self._point(each))}
        if not points or not (is_list or all(map(_SETTING.fullmatch, points))):
            return []
        if not is_list and any(map(IMAGE_NAME.fullmatch, points)):
            raise InputError(
                f"{self.path} has figures for each image. A curve is of the means over the "
                "images: average those of each setting."
            )
        names = dict.fromkeys(key for point in points.values() for key in point)
        if len(points) > MAX_POINTS or len(names) > MAX_COLUMNS:
            raise InputError(f"{self.path} has over {MAX_POINTS:,} points or {MAX_COLUMNS:,} keys.")
        found = [
            Column(self.columns.renamed(self.path, name), [p.get(name) for p in points.values()])
            for name in names
        ]
        if is_list or "codec" in names:
            return found
        has_digits = any(char.isdigit() for key in points for char in key)
        return [*found, Column("codec" if has_digits else "level", list(points))]

    def _pairs(self, rows: list[list[Any]]) -> list[Column]:
        """Return the columns of a list such as `[[0.12, 29.1], ...]`, which the user must name."""
        names = self.columns.listed(self.path, has_header=False)
        if any(len(row) != len(names) for row in rows):
            raise InputError(
                f"{self.path} has lists of {len(rows[0])} numbers, and does not say what they are. "
                "Name them in their order, as in --columns bpp,psnr."
            )
        return list(map(Column, names, zip(*rows, strict=True)))

    def _point(self, value: Any) -> dict[str, Any]:
        """Return the figures of what is a single rate point, or nothing."""
        if not isinstance(value, dict):
            return {}
        for part in (value, *(each for each in value.values() if isinstance(each, dict))):
            if self._has_rate(part) and (part is value or "results" in value):
                lists = any(isinstance(v, list) for k, v in part.items() if self._is_measure(k))
                is_described = part is not value and "description" in value
                own = {} if part is value else part
                return {} if lists or is_described else self._flat(value) | own
        return {}

    def _flat(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Put the settings of a point's config beside its figures. They may tell curves apart."""
        configs = {key: point[key] for key in _CONFIGS if isinstance(point.get(key), dict)}
        pairs = (pair for config in configs.values() for pair in config.items())
        settings = {key: value for key, value in pairs if not self._is_measure(key)}
        return settings | {key: value for key, value in point.items() if key not in configs}

    def _has_rate(self, mapping: Mapping[Any, Any]) -> bool:
        keys = (key for key, value in mapping.items() if not isinstance(value, dict))
        return any(self._kind(key) == "rate" for key in keys)

    def _is_measure(self, key: str) -> bool:
        return self._kind(key) in ("rate", "quality")

    def _kind(self, key: str) -> str:
        return heading_of(self.columns.renamed(self.path, key, count=False)).kind


def _are_numbers(row: Sequence[Any]) -> bool:
    return len(row) > 1 and all(map(is_number, row))
