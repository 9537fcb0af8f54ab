"""The named entries that a run has unless it removes them with `null`."""

from typing import Any

Entries = dict[str, Any]

CALLBACKS: Entries = {"provenance": {}, "model_summary": {}, "timer": {}, "best": {}}
COMPRESSION_CALLBACKS: Entries = {**CALLBACKS, "pictures": {}, "rd_plot": {}}
FOLDER_LOGGERS: Entries = {"jsonl": {}, "csv": {}, "media": {}, "tensorboard": {}}
OPTIMIZERS: Entries = {"net": {"type": "soap"}, "aux": {"type": "adam", "lr": 1e-3}}
SCHEDULERS: Entries = {"net": {"type": "warmup_decay"}}

CONFIG: Entries = {
    "seed": 0,
    "task": {"type": "image"},
    "optimizers": OPTIMIZERS,
    "schedulers": SCHEDULERS,
    "callbacks": {**COMPRESSION_CALLBACKS, "progress": {}},
    "loggers": {"console": {}, **FOLDER_LOGGERS, "aim": {}},
}
