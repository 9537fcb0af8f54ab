"""Finds the curves in JSON of any usual layout, from CompressAI's lists to DCVC's nested points."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from compressai_runner.curves.read.headings import IMAGE_NAME, SETTING, Reader, words_of
from compressai_runner.curves.read.numbers import is_number
from compressai_runner.curves.read.sheets import MAX_COLUMNS, MAX_POINTS, Column, Sheet
from compressai_runner.curves.result.image_sets import claimed_in
from compressai_runner.support.errors import InputError

_MAX_DEPTH = 6
# Keys that only say that figures follow.
_WRAPPERS = {"results", "result", "points", "data", "curves", "curve", "codecs", "metrics", "rd"}
_CONFIGS = ("config", "args", "params", "hparams", "meta")
_SETTING = re.compile(rf"({SETTING})? ?\d[\d e]*|low|mid|medium|high")

_Point = dict[str, Any]


class JsonReader(Reader):
    """Finds the sheets in the content of one JSON file."""

    def sheets(
        self, value: Any, keys: tuple[str, ...] = (), facts: Mapping[str, Any] = {}, name: str = ""
    ) -> Iterator[Sheet]:
        """Yield each sheet in `value`, named by the last `name` and the keys from there to it."""
        if len(keys) > _MAX_DEPTH or not isinstance(value, dict | list) or not value:
            return
        if isinstance(value, dict):
            stated = {key.lower(): each for key, each in value.items()}
            facts, name = {**facts, **stated}, str(stated.get("name") or name)
            if "results" in stated:  # CompressAI's
                value = {"results": stated["results"]}
        parts, about = _parts(value), " ".join(keys)
        if lists := self._lists(value):
            yield Sheet(self._columns(lists), name, about, facts=facts)
            return
        if points := self._of_images(parts, is_in_a_set=bool(keys)):
            if "ave_all_frame_bpp" in points[0] and keys:  # DCVC's key above the clips is their set
                facts, name = {**facts, "dataset": keys[-1]}, name.removesuffix(keys[-1]).strip()
            yield Sheet(self._by_key(points), name, about, facts=facts)
            return
        own = {} if [*parts] == ["results"] else self._points(parts)
        if own:
            yield Sheet(self._by_key(_labelled(own)), name, about, facts=facts)
        for key in (key for key in parts if key not in own):
            word = key if isinstance(key, str) and key.lower() not in _WRAPPERS else ""
            yield from self.sheets(parts[key], (*keys, word), facts, f"{name} {word}".strip())

    def _lists(self, value: Any) -> dict[str, Any]:
        """Return each column of a list for each measure, of one point or of `[[0.1, 29], ...]`."""
        if isinstance(value, list):
            if not all(type(r) is list and len(r) > 1 and all(map(is_number, r)) for r in value):
                return {}
            names = self.listed(has_header=False)
            if any(len(row) != len(names) for row in value):
                raise InputError(
                    f"{self.path} has lists of {len(value[0])} numbers, and does not say what they "
                    "are. Name them in their order, as in --columns bpp,psnr-rgb."
                )
            return dict(zip(names, zip(*value, strict=True), strict=True))
        if not any(self.heading(k).kind == "rate" for k, v in value.items() if type(v) is not dict):
            return {}
        if point := self._point(value):
            return {key: [each] for key, each in point.items() if key.lower() != "name"}
        return {key: each for key, each in value.items() if isinstance(each, list)}

    def _of_images(self, parts: Mapping[Any, Any], is_in_a_set: bool) -> list[_Point]:
        """Return the points under keys that are names of images or clips, or else nothing."""
        found = [
            {"image": image, "key": key, **point}
            for image, part in parts.items()
            for key, point in self._points(_parts(part)).items()
        ]
        names = {point["image"] for point in found}
        if not found or not all(isinstance(name, str) for name in names):
            return []
        is_dcvc = is_in_a_set and all("ave_all_frame_bpp" in point for point in found)
        are_sets = any(claimed_in(name, "title") for name in names)
        if not (all(map(IMAGE_NAME.fullmatch, names)) or (is_dcvc and not are_sets)):
            return []
        # A place in a list is no setting: the images' lists may be in different orders.
        return [{"setting": key, **p} if isinstance(key := p.pop("key"), str) else p for p in found]

    def _points(self, parts: Mapping[Any, Any]) -> dict[Any, _Point]:
        """Return those of the parts that are single rate points."""
        return {key: point for key, part in parts.items() if (point := self._point(part))}

    def _point(self, value: Any) -> _Point:
        """Return the figures of a single rate point with its settings, or nothing for all else."""
        if not isinstance(value, dict) or ("description" in value and "results" in value):
            return {}
        point: _Point = {}
        for config in (value[key] for key in _CONFIGS if isinstance(value.get(key), dict)):
            point |= {key: each for key, each in config.items() if not self.heading(key).is_measure}
        point |= value | (value["results"] if isinstance(value.get("results"), dict) else {})
        measures = {h: each for key, each in point.items() if (h := self.heading(key)).is_measure}
        # DCVC's points also have a list for their frames.
        plain = [each for heading, each in measures.items() if not heading.label]
        figures = plain or list(measures.values())
        if not any(map(is_number, figures)) or any(isinstance(each, list) for each in figures):
            return {}
        return {key: each for key, each in point.items() if not isinstance(each, list | dict)}

    def _by_key(self, points: list[_Point]) -> list[Column]:
        names = dict.fromkeys(key for point in points for key in point)
        if len(points) > MAX_POINTS or len(names) > MAX_COLUMNS:
            raise InputError(f"{self.path} has over {MAX_POINTS:,} points or {MAX_COLUMNS:,} keys.")
        return self._columns({name: [point.get(name) for point in points] for name in names})

    def _columns(self, lists: Mapping[str, Any]) -> list[Column]:
        return [Column(self.heading(key, is_final=True), cells) for key, cells in lists.items()]


def _parts(value: Any) -> dict[Any, Any]:
    """Return what a list or an object holds, by its place or its key."""
    if isinstance(value, dict):
        return {key: part for key, part in value.items() if key not in _CONFIGS}
    return dict(enumerate(value)) if isinstance(value, list) else {}


def _labelled(points: Mapping[Any, _Point]) -> list[_Point]:
    """Give each point its key, as its setting if all keys are such as `q1`, or else as its name."""
    if not all(isinstance(key, str) for key in points):
        return list(points.values())
    role = "setting" if all(_SETTING.fullmatch(words_of(key)) for key in points) else "label"
    return [{role: key, **point} for key, point in points.items()]
