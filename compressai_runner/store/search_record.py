"""A search's `tune.json`, which lists its trials. Their own folders say how they did."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from compressai_runner.config.grid import Values
from compressai_runner.store.runs import SEARCH_FILE
from compressai_runner.support.files import DamagedRecord, read_versioned, write_json

FORMAT_VERSION = 1

#: By epoch, as text: a trial's best value so far, of which lower is better, and its learning rate.
Curve = dict[str, tuple[float, float]]


@dataclass
class SearchRecord:
    """Holds what a search needs to go on, and what its running trials are judged by."""

    metric: str
    #: `min` or `max`.
    mode: str
    #: A digest of the trials' length, and of the settings that define the metric.
    basis: str
    #: The values of each trial that was ever asked for, in order.
    trials: list[Values] = field(default_factory=list)
    #: The curves of the finished trials, if trials are pruned.
    finished: list[Curve] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        write_json(folder / SEARCH_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def read_search(folder: Path) -> SearchRecord | None:
    """Read the record of a search's folder, or return None if the folder is no search."""
    if not (file := folder / SEARCH_FILE).exists():
        return None
    damaged = f"{file} is not a search's record. Use another name."
    record = read_versioned(file, FORMAT_VERSION, damaged)
    try:
        return SearchRecord(**{k: v for k, v in record.items() if k != "format_version"})
    except TypeError:
        raise DamagedRecord(damaged) from None
