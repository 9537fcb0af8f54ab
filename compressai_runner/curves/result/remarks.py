"""What a reader of a curve must be told beside its figures, on the console and in every table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from compressai_runner.curves.result import exact
from compressai_runner.curves.result.protocol import differences
from compressai_runner.curves.result.result import Result
from compressai_runner.support.console import listed


def remarks(curves: Sequence[Result]) -> list[str]:
    """Return each sentence once: what is left out of these curves, and what flatters them."""
    own = (sentence for curve in curves for sentence in _of(curve))
    unlike = (f"Compared across protocols: {each}." for each in differences(curves).values())
    return list(dict.fromkeys([*unlike, *own, *_of_padding(curves)]))


def _of_padding(curves: Sequence[Result]) -> Iterator[str]:
    """Tell of models that are padded differently, unless the images need no padding."""
    names: dict[str, set[str]] = defaultdict(set)
    for curve in curves:
        for point in curve.points_of_seeds:
            multiple = point.settings.get("pad_multiple")
            sides = (row.get(side, 0) for row in point.rows for side in ("width", "height"))
            if isinstance(multiple, int) and multiple > 0 and any(n % multiple for n in sides):
                names[str(point.settings.get("pad_mode", "zeros"))].add(curve.name)
    if len(names) > 1:
        modes = "; ".join(f"{mode} in {listed(sorted(names[mode]), 3)}" for mode in sorted(names))
        yield (
            f"The points are padded differently ({modes}), which moves their scores. "
            "To compare the models alone, evaluate them all with one --pad-mode."
        )


def _of(curve: Result) -> Iterator[str]:
    points = curve.points_of_seeds
    yield from (note for each in (curve, *curve.seeds) for note in each.notes)
    if counted := exact.note(curve):
        yield counted
    if edited := sorted({str(file) for p in points for file in p.settings.get("edited_code", ())}):
        yield f"{curve.name} is scored with other code than trained it, in {listed(edited)}."
    if seen := sorted({str(name) for p in points for name in p.settings.get("trained_on") or ()}):
        yield (
            f"{curve.name} was trained on {len(seen)} of the {curve.images.counted} that score it "
            f"({listed(seen, 3)}), which flatters it."
        )
