"""Keeps finished rows, so that a repeated or interrupted evaluation does not redo them."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard import CODECS
from compressai_runner.curves.result.result_file import read_json
from compressai_runner.media.medium import subject_of
from compressai_runner.scoring.metrics import METRICS, Metric
from compressai_runner.scoring.scorer import versions
from compressai_runner.support.errors import naming
from compressai_runner.support.files import to_json


def work_key(codec: Codec, metrics: Mapping[str, Metric]) -> str:
    """Return a key that changes with all that a point's rows depend on, other than the images."""
    if (identity := codec.identity()) is None:
        return uuid.uuid4().hex[:16]  # which matches no earlier row
    code = {name: metric.identity() for name, metric in metrics.items()}
    task = codec.origin.get("config", {}).get("task")
    facts = [identity, type(codec).__name__, codec.describe(), task, code, versions()]
    if (source := str(codec.origin.get("source"))) in CODECS and "=" in source:
        facts.append(source)  # a user's `identity` may leave out the options
    if "code" in codec.origin:  # `identity` misses the files that only hold functions
        facts.append(codec.origin["code"])
    facts.append(codec.medium.protocol())  # the same pixels score otherwise under other rules
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def set_subject(images: str | None) -> str:
    """Return the subject under which the measures of a whole set are kept, by its fingerprint."""
    return f"set {images}"


class Journal:
    """Stores an evaluation's finished values, each under a rate point's key and a subject.

    The subject is `subject_of` a row, the profiled size for a complexity, or a
    `set_subject`. The values are read from the result file `out`, and from a hidden file beside it
    to which new ones are added. Evaluations that share that file cannot take each other's values
    for their own, since a key stands for all that its values depend on.
    """

    def __init__(self, out: Path | None) -> None:
        self._out = out
        self._file = out and out.resolve().with_name(f".{out.name}.rows")
        self._values: dict[tuple[str, str], Any] = {}
        if out:  # whether a file that is no result may be replaced is not decided here
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                self._read_result(out)
        self._values |= self._added()

    def get(self, key: str, subject: str) -> Any:
        return self._values.get((key, subject))

    def add(self, key: str, subject: str, value: Any) -> None:
        line = to_json([key, subject, value])
        self._values[key, subject] = json.loads(line)[2]
        if self._file:
            with naming(self._out):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("a") as file:
                    file.write(f"\n{line}")

    def discard(self) -> None:
        """Delete the file once the result holds its rows, unless another evaluation has added."""
        if self._file and self._added().keys() <= self._values.keys():
            self._file.unlink(missing_ok=True)

    def _added(self) -> dict[tuple[str, str], Any]:
        found = {}
        with contextlib.suppress(FileNotFoundError):
            lines = self._file.read_bytes().splitlines() if self._file else []
            for line in lines:
                with contextlib.suppress(ValueError, TypeError):  # a line that a kill cut short
                    key, subject, value = json.loads(line)
                    found[key, subject] = value
        return found

    def _read_result(self, out: Path) -> None:
        result = read_json(out)
        keys = [point.get("key") for point in result["points"]]
        for row in result["images"]:
            self._values[keys[row.pop("point")], subject_of(row)] = row
        for key, point in zip(keys, result["points"], strict=True):
            self._values[key, point.get("complexity_size")] = point.get("complexity")
            self._values[key, "machine"] = point.get("machine")
        subject, means = set_subject(result["data"]["fingerprint"]), result["results"]
        of_set = [name for name, metric in METRICS.items() if metric.is_of_set and name in means]
        for number, key in enumerate(keys):
            self._values[key, subject] = {name: means[name][number] for name in of_set}
