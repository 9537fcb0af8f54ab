"""Scores codecs on images or clips, and collects the rows into one Result.

Each item is really encoded to bytes and decoded again, by a twin of the codec. All scores come from
here: those of inference loaders, `evaluate`, runs' and studies' references, and a report's crops.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from compressai_runner.codecs.apart import Apart, apart
from compressai_runner.codecs.codec import Codec, OtherSymbolsError, UndecodableError
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.standard.outside import OutsideCodec
from compressai_runner.curves.result.exact import tally
from compressai_runner.curves.result.measures import Measure
from compressai_runner.curves.result.result import RatePoint, Result, Row
from compressai_runner.media.item import Item
from compressai_runner.media.medium import Kept, Medium, MetricFunctions, Scored
from compressai_runner.scoring.means import (
    gap_to_estimate,
    means,
    too_small_for_ms_ssim,
    with_decibels,
)
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.whole_sets import SetMeasures
from compressai_runner.support.console import warn
from compressai_runner.support.devices import choose_device, device_name, processor_name
from compressai_runner.support.errors import InputError, RunError, describe, is_out_of_memory
from compressai_runner.support.extras import installed_version


class Scorer:
    """Scores the rate points of one curve, and keeps their rows.

    Args:
        codecs: One for each rate point, all of one medium.
        metrics: Names of metrics. By default, all that are registered.
        device: Where the networks of perceptual metrics run. By default, a GPU if there is one.
        options: Settings of the medium, such as `frames`, which the codecs are given.
    """

    def __init__(
        self,
        codecs: Sequence[Codec],
        metrics: Iterable[str] | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        self.codecs = codecs
        self.metrics = {name: METRICS[name] for name in METRICS.chosen(metrics)}
        self.medium = _shared_medium(codecs, options)
        for metric in self.metrics.values():
            metric.check(self.medium)
        #: How each metric that has a network is computed.
        self.networks = {name: m.network() for name, m in self.metrics.items() if m.network}
        if not isinstance(device, torch.device):
            device = choose_device(device or "auto") if self.networks else torch.device("cpu")
        self.device = device
        self.sets = SetMeasures(self.metrics, self.device)
        #: For each codec: its rows so far, and what its point is to record beside its own settings.
        self.rows: list[list[Row]] = [[] for _ in codecs]
        self.settings: list[dict[str, Any]] = [{} for _ in codecs]
        self._warm: set[int] = set()
        self._apart: list[Apart] = []
        self._checked: set[int] = set()

    def score(
        self, point: int, item: Item, warm_up: bool = True, keep: Kept | None = None
    ) -> Scored:
        """Code one item with one codec, without keeping the row. A first call warms up untimed."""
        if item.noun != self.medium.noun:
            raise InputError(f"{item.name} is no {self.medium.noun}, which the codec is for.")
        metrics = self.functions(self.metrics)
        # An outside program starts anew each time, and may take minutes.
        warm_up &= point not in self._warm and not isinstance(self.codecs[point], OutsideCodec)
        codec = self._checked_apart(point, item)
        try:
            scored = self.medium.score(codec, item, metrics, warm_up, keep)
        except UndecodableError as error:
            cause = error.MODELS_FAULT if isinstance(error, OtherSymbolsError) else error
            raise RunError(f"{item.name} was encoded, but not decoded: {cause}") from error
        self._warm.add(point)
        self.sets.add(point, item, scored.decoded)
        return scored._replace(row=with_decibels(scored.row))

    def _checked_apart(self, point: int, item: Item) -> Apart:
        """Return a point's codec with its own decoder. The levels of a model are checked once."""
        self._apart = self._apart or apart(self.codecs)
        pair = self._apart[point]
        subject = pair.codec.model if isinstance(pair.codec, LearnedCodec) else pair.codec
        if id(subject) not in self._checked:
            pair.check((item.height, item.width))
            self._checked.add(id(subject))
        return pair

    def functions(self, names: Iterable[str]) -> MetricFunctions:
        """Return the function of each of these metrics that has a value for a single item."""
        of_items = [name for name in names if not self.metrics[name].is_of_set]
        return {name: self.metrics[name].on(self.medium, self.device) for name in of_items}

    def add(self, item: Item) -> list[Scored]:
        """Score one item with every codec, and keep the rows."""
        found = [self.score(point, item) for point in range(len(self.codecs))]
        for rows, scored in zip(self.rows, found, strict=True):
            rows.append(scored.row)
        return found

    def complexity(self, point: int, item: Item) -> dict[str, Any]:
        """Return a learned codec's cost as settings for its point, or {} if it is not counted."""
        if not isinstance(codec := self.codecs[point], LearnedCodec):
            return {}
        reader = self._checked_apart(point, item).reader
        try:
            counted = codec.complexity(item, reader)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if not isinstance(error, RunError | InputError):  # else its rows will say the same
                warn(f"the complexity is left out: {describe(error)}")
            return {}
        self._warm.add(point)
        return {"complexity": counted, "complexity_size": f"{item.width}x{item.height}"}

    def result(self, name: str, folder: Path | None = None) -> Result:
        """Return the rows so far as a curve. The items' names start from `folder`."""
        points = []
        for point, (codec, rows) in enumerate(zip(self.codecs, self.rows, strict=True)):
            stated = {**codec.describe(), **codec.origin, "machine": machine_of(codec)}
            settings = stated | self.settings[point] | tally(rows)
            settings.pop("label", None)
            of_set = self.sets.conclude(point, [row["digest"] for row in rows])
            points.append(RatePoint(means(rows) | of_set, rows, settings))
        rate = "bytes" if self.codecs[0].writes_bytes else "estimate"
        protocol = {"rate": rate, **self.medium.protocol(self.rows[0]), "versions": versions()}
        # So that `bdrate` and `report` know units and directions without the metrics' code.
        if own := [m.measure for n, m in self.metrics.items() if m.measure != Measure.named(n)]:
            protocol["metrics"] = {m.name: {"unit": m.unit, "better": m.better} for m in own}
        if self.networks:
            of_sets = self.sets.facts(self.rows[0])
            protocol["perceptual"] = {n: d | of_sets.get(n, {}) for n, d in self.networks.items()}
        return Result.measured(name, points, protocol, folder)

    def problems(self) -> list[str]:
        """Return warnings about the means, such as that some images are too small for MS-SSIM."""
        found = self.medium.problems(rows := self.rows[0])
        if absent := too_small_for_ms_ssim(rows):
            found.append(f"{absent} of {len(rows)} {self.medium.noun}s are too small for MS-SSIM")
        for name, metric in self.metrics.items():
            if metric.size_problem and (empty := [row for row in rows if row[name] is None]):
                cause = metric.size_problem(empty[0]["width"], empty[0]["height"])
                found.append(f"{len(empty)} of {len(rows)}, such as {empty[0]['name']}: {cause}")
        found += [f["too_small"] for f in self.sets.facts(rows).values() if "too_small" in f]
        if not self.codecs[0].writes_bytes:
            return [*found, "the model has no compress(), so its rate is only an estimate"]
        gaps = sorted(filter(None, map(gap_to_estimate, self.rows)))
        return found + [text for _, text in gaps[-1:]]


def largest(items: Iterable[Item]) -> Item:
    """Return the item with the most pixels, on which a codec's complexity is counted."""
    return max(items, key=lambda item: item.width * item.height)


def machine_of(codec: Codec) -> str:
    """Name the processor that takes a codec's times here, and the GPU if it runs on one."""
    device = getattr(codec, "device", None)
    if isinstance(device, torch.device) and device.type == "cuda":
        return f"{processor_name()}, {device_name(device)}"
    return processor_name()


def versions() -> dict[str, str | None]:
    """Return the versions of the packages that a score depends on."""
    names = ("compressai-runner", "compressai", "torch", "pillow", "pytorch-msssim")
    return {name: installed_version(name) for name in names}


def _shared_medium(codecs: Sequence[Codec], options: dict[str, Any]) -> Medium:
    """Give the codecs these options, and check that they then belong on one curve."""
    if len({codec.writes_bytes for codec in codecs}) > 1:
        raise InputError("some sources write bytes and others only estimate. Evaluate them apart.")
    if len(kinds := sorted({codec.medium.kind for codec in codecs})) > 1:
        raise InputError(
            f"some sources code {kinds[1]} and others {kinds[0]}. Evaluate them apart."
        )
    for codec in codecs:
        if (changed := codec.medium.changed(**options)) != codec.medium:
            if changed.samples != codec.medium.samples:
                codec.check_samples(changed.samples)
            codec.medium = changed
    for key, value in codecs[0].medium.options.items():
        if any(codec.medium.options[key] != value for codec in codecs):
            option = f"--{key.replace('_', '-')}"
            raise InputError(f"the sources differ in {key}. Choose one for all with {option}.")
    return codecs[0].medium
