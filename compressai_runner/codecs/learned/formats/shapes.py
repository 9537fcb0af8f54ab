"""Works out a model's `shape` from the image's size, so that files can leave it out.

`shape` is opaque: ELIC's is a nested dict. But each number in it is constant, or grows with the
height, the width or both, and two small trial images show which.
"""

import math
from dataclasses import dataclass
from typing import Any

#: The second trial image's sides, in units of the first one's.
TALLER, WIDER = 2, 3


@dataclass(frozen=True)
class ShapeRule:
    """Predicts a model's `shape` for any image size, and checks a `shape` that a file gives.

    `small` is the shape for a square of side `unit`, and `large` that for the second trial image.
    """

    unit: int
    small: Any
    large: Any
    #: `small` as the model returned it, with its own container types.
    example: Any

    def predict(self, height: int, width: int) -> Any:
        """Return the shape for this size, or raise ValueError if it does not follow from sizes."""
        rows, columns = height / self.unit, width / self.unit
        growth = {1: 1, TALLER: rows, WIDER: columns, TALLER * WIDER: rows * columns}

        def follow(small: Any, large: Any) -> Any:
            if type(small) is type(large) is int and small and large / small in growth:
                return round(small * growth[large // small])
            if pairs := _pairs(small, large):
                items = [follow(*pair) for pair in pairs]
                is_dict = isinstance(small, dict)
                return dict(zip(small, items, strict=True)) if is_dict else tuple(items)
            if small != large:
                raise ValueError
            return small

        return follow(self.small, self.large)

    def allows(self, shape: Any, height: int, width: int) -> bool:
        """Return whether `shape` has at most the trial's number of elements for each pixel."""
        blocks = math.ceil(height / self.unit) * math.ceil(width / self.unit)

        def fits(small: Any, given: Any) -> bool:
            if not (pairs := _pairs(small, given)):
                both_numbers = type(small) is type(given) is int
                return 0 <= given <= small * blocks if both_numbers else small == given
            sizes = [pair for pair in pairs if type(pair[0]) is type(pair[1]) is int]
            most = blocks * math.prod(a for a, _ in sizes)
            return all(fits(*pair) for pair in pairs) and math.prod(b for _, b in sizes) <= most

        return fits(self.small, shape)


def rule_of(unit: int, found: list[Any]) -> ShapeRule | None:
    """Return the rule behind the two trial images' shapes, unless they hold more than sizes."""
    try:
        small, large = map(as_stored, found)
        rule = ShapeRule(unit, small, large, example=found[0])
        rule.predict(unit, unit)
    except Exception:  # comparing arrays raises errors of several kinds
        return None
    return rule


def as_stored(shape: Any) -> Any:
    """Convert every sequence in a shape to a tuple, as reading it from a file does."""
    if isinstance(shape, dict):
        return {key: as_stored(value) for key, value in shape.items()}
    return tuple(map(as_stored, shape)) if isinstance(shape, list | tuple) else shape


def like(example: Any, shape: Any) -> Any:
    """Give a stored shape the container types of `example`, since the model may rely on them."""
    if isinstance(example, dict):
        return {key: like(example[key], value) for key, value in shape.items()}
    if not isinstance(example, list | tuple):
        return shape
    items = map(like, example, shape)
    return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)


def _pairs(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """Pair up the items of two containers, or return nothing if their structures differ."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [(first[key], second[key]) for key in first]
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return list(zip(first, second, strict=True))
    return []
