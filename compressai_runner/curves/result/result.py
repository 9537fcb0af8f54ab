"""The one result type: a codec's rate points on one set of images or clips.

The scorer makes one, a result file is read into one, and a published anchor is one too. Each is a
rate-distortion curve, even if it has a single point.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compressai_runner.curves.result import measures, tuning
from compressai_runner.curves.result.image_sets import ImageSet, fingerprint, recognise
from compressai_runner.curves.result.measures import Measure
from compressai_runner.support.console import plural
from compressai_runner.support.environment import without_values
from compressai_runner.support.notebook import plot, table
from compressai_runner.support.secrets import redact_tree

FORMAT_VERSION = 1
# What a curve's rate counts.
RATES = {
    "file": "whole files",
    "payload": "the entropy coder's bytes, without a header",
    "estimate": "an estimate from the model's likelihoods",
    "unstated": "not stated",
}
#: The size and scores of one image or clip at one rate point. See docs/reference/formats.md.
Row = dict[str, Any]
#: The keys of a row that are no scores.
ROW_FACTS = ("name", "width", "height", "digest", "left_out", "listed")


class Content(dict[str, Any]):
    """The content of a result file, which a notebook shows as a table and a plot."""

    def _repr_html_(self) -> str:
        means = self["results"]
        shown = [key for key in means if key == "bpp" or key.endswith("_time") or _is_shown(key)]
        shown = [key for key in shown if any(value is not None for value in means[key])]
        rows = [["source", *shown]]
        for number, point in enumerate(self["points"]):
            values = (means[key][number] for key in shown)
            source = str(point.get("source", number))
            rows.append([source, *("-" if each is None else f"{each:.4f}" for each in values)])
        count = plural(self["data"]["count"], "clip" if "video" in self["protocol"] else "image")
        title = f"{self['name']}: {count}. {self['description']}."
        text = table(title, rows, self.get("notes", ()))
        if metric := next(filter(_is_shown, shown), None):
            points = [p for p in zip(means["bpp"], means[metric], strict=True) if None not in p]
            titles = measures.RATE_TITLES["bpp"], Measure.named(metric).axis_title
            text += plot([(self["name"], points)], *titles)
        return text


def _is_shown(score: str) -> bool:
    return measures.is_quality(score) and "-db" not in score and not measures.is_of_a_band(score)


@dataclass(frozen=True)
class RatePoint:
    """Holds one setting of a codec, with all that was measured at it.

    `scores` are the means over the images, as a result file spells them, and None where a metric
    did not apply. Other people's curves have only those, and no `rows` or `settings`.
    """

    scores: Mapping[str, Any]
    rows: Sequence[Row] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def means(self) -> dict[str, float]:
        """The scores in the spelling that all curves share, for comparing them."""
        return measures.comparable(self.scores)

    @functools.cached_property
    def by_image(self) -> dict[str, Row]:
        """The rows, spelt as `means` is, under keys that match an image across results."""
        found, seen = {}, Counter[str]()
        for row in self.rows:
            image = row.get("digest") or row["name"]
            facts = {key: row.get(key) for key in ROW_FACTS}
            if row.get("frames"):
                facts["frames"] = [measures.numbers_in(frame) for frame in row["frames"]]
            found[f"{image}/{seen[image]}"] = measures.comparable(row) | facts
            seen[image] += 1  # a set may hold one picture twice
        return found

    @property
    def config(self) -> dict[str, Any]:
        return self.settings.get("config") or {}

    @property
    def code(self) -> str | None:
        """A digest of the user's code behind it, if there is any."""
        return self.settings.get("code")

    @property
    def complexity(self) -> dict[str, float]:
        return measures.numbers_in(self.settings.get("complexity") or {})

    @property
    def source(self) -> str | None:
        """The source text that opens this point's codec again, if it is known."""
        return tuning.source_of(self.settings)

    @property
    def recorded(self) -> dict[str, Any]:
        """Its settings as a file holds them, without secrets or private values."""
        items = self.settings.items()
        return redact_tree({key: without_values(each, key != "config") for key, each in items})

    def of_run(self, folder: Path, config: dict[str, Any]) -> "RatePoint":
        """Return this point with its run's config, and the folder in which that run lies now."""
        level = self.settings.get("level")
        source = f"{folder}:{level}" if type(level) is int else str(folder)
        return replace(self, settings={**self.settings, "source": source, "config": config})


@dataclass(frozen=True)
class Result:
    """A rate-distortion curve, with the rows and the protocol behind it where those are known."""

    name: str
    #: Its file, its runs or, for a published anchor, the citation.
    origin: str
    points: tuple[RatePoint, ...]
    images: ImageSet
    #: What the rate counts, as a key of RATES.
    rate: str = "unstated"
    #: How it was measured, as in the result file.
    protocol: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it is one of the built-in published curves.
    published: bool = False
    #: Whether it is of a standard codec that was measured to compare other curves with.
    is_anchor: bool = False
    runs: tuple[Path, ...] = ()
    #: Whether it is the variant that its study compares the others with.
    is_baseline: bool = False
    #: Sentences on how it was put together, such as which runs are left out.
    notes: tuple[str, ...] = ()
    #: The seed that a table gives for it. That of a trained point is in its config.
    seed: str | None = None
    #: If it is the mean of curves that differ only in their seed: those curves.
    seeds: tuple["Result", ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "notes", tuple(without_values(self.notes, words=True)))

    @classmethod
    def measured(
        cls, name: str, points: Iterable[RatePoint], protocol: Mapping[str, Any], path: Path | None
    ) -> "Result":
        """Build a result from the scorer's points. The images' names are relative to `path`."""
        points = tuple(sorted(points, key=lambda point: point.scores["bpp"]))
        rows = points[0].rows
        images = ImageSet(fingerprint=fingerprint(row["digest"] for row in rows))
        images = recognise(replace(images, path=str(path) if path else None), rows)
        rate = "estimate" if protocol["rate"] == "estimate" else "file"
        return cls(name, name, points, images, rate, protocol)

    def as_json(self) -> dict[str, Any]:
        """Return the content of its result file: CompressAI's results JSON, with more keys."""
        keys = dict.fromkeys(key for point in self.points for key in point.scores)
        content = {
            "name": self.name,
            "description": self.description,
            "format_version": FORMAT_VERSION,
            **({"notes": self.notes} if self.notes else {}),
            "results": {key: [point.scores.get(key) for point in self.points] for key in keys},
            "points": [point.recorded for point in self.points],
            "data": {
                "fingerprint": self.images.fingerprint,
                "count": self.images.count,
                "ms-ssim-count": sum(
                    row.get("ms-ssim-rgb", row.get("ms-ssim")) is not None
                    for row in self.points[0].rows
                ),
                **({"path": self.images.path} if self.images.path else {}),
            },
            "protocol": self.protocol,
            "images": [{"point": n, **row} for n, p in enumerate(self.points) for row in p.rows],
        }
        return Content(content)

    @property
    def description(self) -> str:
        estimated = self.rate == "estimate"
        return "Entropy estimate; no bytes were written" if estimated else "Real bitstreams"

    @property
    def label(self) -> str:
        """The name for display, which says where an anchor is from, or that it is an estimate."""
        mark = self.kind if self.is_anchor or self.kind == "published" else None
        if self.kind == "logged":
            mark = f"logged by {self.points[0].settings['logged_by']}"
        if self.is_anchor and self.name.endswith(")"):  # after its tuning, as in `AVIF (psnr)`
            return f"{self.name[:-1]}, {mark})"
        marks = ", ".join(filter(None, [mark, "estimate" if self.rate == "estimate" else None]))
        return f"{self.name} ({marks})" if marks else self.name

    @property
    def kind(self) -> str:
        """How it is known: `measured`, `published`, `logged` by another tool, or only `stated`."""
        if self.points[0].rows:
            return "measured"
        if "logged_by" in self.points[0].settings:
            return "logged"
        return "published" if self.images.grounds == "published" else "stated"

    @property
    def by_seed(self) -> tuple["Result", ...]:
        """The curve of each seed, which is this one unless it is their mean."""
        return self.seeds or (self,)

    @property
    def points_of_seeds(self) -> list[RatePoint]:
        """The points as they were measured, before any mean over the seeds."""
        return [point for each in self.by_seed for point in each.points]

    @property
    def is_trained(self) -> bool:
        """Whether it is of runs, or has seeds, so that another seed would give another curve."""
        return bool(self.seed or self.seeds) or all(point.config for point in self.points)

    @property
    def is_foreign(self) -> bool:
        """Whether it is from someone's own file, so that only its headings tell its units."""
        is_known = self.images.grounds == "published"  # by its rates, whatever they are called
        is_known &= self.has("bpp") or self.images.noun == "clip"
        return not (is_known or self.points[0].rows)

    @property
    def rate_key(self) -> str:
        return "bpp" if self.has("bpp") else "bitrate"

    @property
    def by_rate(self) -> list[RatePoint]:
        key = self.rate_key
        return sorted(self.points, key=lambda point: point.means[key])

    @property
    def metrics(self) -> list[str]:
        """Its measures of quality, with MS-SSIM in dB only."""
        names = dict.fromkeys(name for point in self.points for name in point.means)
        return [
            name for name in names if name == measures.axis_of(name) and measures.is_quality(name)
        ]

    @property
    def coders(self) -> str:
        """The coders that gave its times, as in `the fast coder, in float32`, if known."""
        found = {(p.settings.get("coder"), p.settings.get("arithmetic")) for p in self.points}
        names = sorted(f"the {name} coder, in {arithmetic}" for name, arithmetic in found if name)
        return "; ".join(names).replace("the own", "the model's own")

    @property
    def machine(self) -> str:
        """What its times were taken on. Somebody else's curve has a machine of its own."""
        if not self.points[0].rows:
            return f"the machine of {self.label}"
        unknown = "an unrecorded machine ({})"
        found = (
            p.settings.get("machine") or unknown.format(p.settings.get("device") or "cpu")
            for p in self.points
        )
        return "; ".join(sorted({*found}))

    @property
    def video(self) -> dict[str, Any]:
        """The settings with which its clips were coded and scored, where they are known."""
        return video if isinstance(video := self.protocol.get("video"), dict) else {}

    @property
    def samples(self) -> dict[str, Any]:
        """The `channels` and `peak` that it was measured with, unless its images are photos."""
        return dict(self.protocol.get("samples") or {})

    @property
    def networks(self) -> dict[str, dict[str, Any]]:
        """How each of its built-in perceptual metrics was computed."""
        return self.protocol.get("perceptual") or {}

    def has(self, key: str) -> bool:
        """Return whether every point has a value for this measure."""
        return all(key in point.means for point in self.points)

    def pairs(self, metric: str, rate_key: str | None = None) -> list[tuple[float, float]]:
        """Return (rate, quality) for each point that has the metric, by rising rate."""
        key = rate_key or self.rate_key
        return sorted({(p.means[key], p.means[metric]) for p in self.points if metric in p.means})

    def has_points_of(self, other: "Result") -> bool:
        """Return whether both are one curve, which may have been typed or stored twice."""
        key, metrics = shared_rate_key([self, other]), {*self.metrics} & {*other.metrics}
        if not (key and metrics and len(self.points) == len(other.points)):
            return False
        ours, theirs = (sum(curve.pairs(min(metrics), key), ()) for curve in (self, other))
        close = (math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=False))
        return len(ours) == len(theirs) and all(close)

    def is_measured_like(self, other: "Result") -> bool:
        """Return whether both results have the same pixels, peak and video settings."""
        return self.conditions == other.conditions

    @property
    def conditions(self) -> tuple[Any, ...]:
        """What it was measured on, and under which settings."""
        conditions = self.images.fingerprint, self.video
        return (*conditions, self.samples) if self.samples else conditions


def shared_rate_key(curves: Sequence[Result]) -> str | None:
    """Return the rate that all the curves have: `bpp`, or else `bitrate`, or else None.

    Our video results have both, and most published ones only `bitrate`.
    """
    return next((key for key in ("bpp", "bitrate") if all(c.has(key) for c in curves)), None)


def measure_in(curves: Iterable[Result], name: str) -> Measure:
    """Return a measure's unit and direction, from the first curve to declare them or its name."""
    for curve in curves:
        for spelling, declared in curve.protocol.get("metrics", {}).items():
            if measures.standard_name(spelling) == name:
                return Measure(name, declared["unit"], declared["better"])
    return Measure.named(name)
