"""The doctor's report: its keys, its verdict, and its text. See docs/train/doctor.md."""

import platform
import textwrap
from collections.abc import Iterator
from typing import Any

import psutil

from compressai_runner.config.schema import crop_sides
from compressai_runner.support.console import percent
from compressai_runner.support.extras import installed_version

Report = dict[str, Any]

FORMAT_VERSION = 1
#: Each check, with its name in the text.
CHECKS = {
    "plain": "plain step",
    "fast_layers": "fast layers",
    "precision": "half precision",
    "graph": "CUDA graph",
    "compile": "compiled",
    "resume": "stop and resume",
    "round_trip": "coded round trip",
    "parts": "parts of a step",
}
SPEEDUPS = ("fast_layers", "precision", "graph", "compile")
NO_TIME = "there was no time left for it"

_PACKAGES = ("compressai-runner", "torch", "compressai", "catalyst", "aim", "numpy", "triton")
_ERRORS = ("loss", "gradient")
_COSTS = ("ms_per_step", "kmacs")
_WIDTH = 100


class Status:
    """What became of a check."""

    WORKS, DIFFERS, FAILS, RUNNING, NOT_TRIED = "works", "differs", "fails", "running", "not tried"
    #: The speed-up did not match the plain step or did not run, so a run would go on without it.
    DROPPED = "dropped"


def new_report() -> Report:
    """Return a report with only the facts that need no torch, since torch may be what is broken."""
    versions = {name: found for name in _PACKAGES if (found := installed_version(name))}
    memory = psutil.virtual_memory().total
    return {
        "format_version": FORMAT_VERSION,
        "versions": {"python": platform.python_version(), **versions},
        "machine": {"platform": platform.platform(), "memory_gb": memory / 1e9},
        "device": None,
        "model": None,
        "checks": {name: {"status": Status.NOT_TRIED} for name in CHECKS},
        "estimate": None,
        "warnings": [],
        "problems": [],
    }


def problems_in(report: Report) -> list[str]:
    """List what would stop or spoil a run.

    A speed-up that the run would leave out is no problem.
    """
    found = [problem] if (problem := (report["device"] or {}).get("problem")) else []
    for name, check in report["checks"].items():
        # A speed-up that differs is a named precision, of which a run only warns.
        differs = check["status"] == Status.DIFFERS and name not in SPEEDUPS
        if (differs or check["status"] == Status.FAILS) and check.get("used", True):
            found.append(f"{_label(name, check)}: {check['note']}")
    return found


def as_text(report: Report) -> str:
    """Format the report for the console."""
    sections = [_header, _speedups, _parts, _other_checks, _conclusion]
    return "\n\n".join(filter(None, ("\n".join(section(report)) for section in sections)))


def _header(report: Report) -> Iterator[str]:
    machine, device, model = report["machine"], report["device"], report["model"]
    yield _field("Versions", ", ".join(f"{name}=={v}" for name, v in report["versions"].items()))
    cores = f"{machine['cores']} cores, " if "cores" in machine else ""
    yield _field("Machine", f"{machine['platform']}, {cores}{machine['memory_gb']:.0f} GB")
    if device and device["type"] == "cuda":
        yield _field(
            "Device",
            f"{device['name']}, {device['memory_gb']:.0f} GB, compute capability "
            f"{device['capability']}, CUDA {device['cuda']}, one of {device['gpus']}",
        )
    elif device and device["type"]:
        yield _field("Device", f"cpu, {device['threads']} threads, {device['instructions']}")
    if model:
        size = f"{model['parameters']:,} parameters, " if model.get("parameters") else ""
        height, width = crop_sides(model["crop"])
        batch = f"batches of {model['batch_size']} sample crops of {width}x{height}"
        yield _field("Model", f"{model['type']}, {size}on {batch}")


def _speedups(report: Report) -> Iterator[str]:
    def row(*cells: str) -> str:
        return "{:18}{:11}{:10}{:>10}{:>14}{:>18}".format(*cells).rstrip()

    yield row("", "", "in a run", "ms a step", "loss off by", "gradient off by")
    for name in ("plain", *SPEEDUPS):
        check = report["checks"][name]
        used = {True: "on", False: "off", None: ""}[check.get("used")]
        span = f"{check['ms_per_step']:,.1f}" if "ms_per_step" in check else ""
        errors = [percent(check[key]) if check.get(key) is not None else "" for key in _ERRORS]
        yield row(_label(name, check), check["status"], used, span, *errors)
        if check.get("note"):
            yield _field("", check["note"], indent=4)


def _parts(report: Report) -> Iterator[str]:
    check = report["checks"]["parts"]
    if "parts" not in check:
        yield _field(f"{CHECKS['parts']:18}{check['status']}", check.get("note", ""), indent=29)
        return
    row = "{:39}{:>10}{:>7}{:>18}{:>7}".format
    yield row("", "ms a step", "", "kMACs a pixel", "").rstrip()
    totals = {key: sum(part.get(key, 0) for part in check["parts"].values()) for key in _COSTS}
    for name, part in [*check["parts"].items(), ("in all", totals)]:
        cells = []
        for key, total in totals.items():
            is_known = key in part and total
            cells += [f"{part[key]:,.1f}", f"{part[key] / total:.0%}"] if is_known else ["", ""]
        yield row(name, *cells).rstrip()


def _other_checks(report: Report) -> Iterator[str]:
    for name in ("resume", "round_trip"):
        check = report["checks"][name]
        yield _field(f"{CHECKS[name]:18}{check['status']}", check.get("note", ""), indent=29)


def _conclusion(report: Report) -> Iterator[str]:
    if estimate := report["estimate"]:
        span = _duration(estimate["hours"])
        yield _field(
            "Estimate",
            f"{span} for {estimate['steps']:,} steps, and {estimate['memory_gb']:.1f} GB of the "
            f"device's {report['device']['memory_gb']:.0f} GB. {' '.join(estimate['notes'])}",
        )
    for warning in report["warnings"]:
        yield _field("Warning", warning)
    for problem in report["problems"]:
        yield _field("Problem", problem)
    if not report["problems"]:
        untried = any(check.get("note") == NO_TIME for check in report["checks"].values())
        scope = " in what there was time to try" if untried else ""
        yield f"No problem was found{scope}."


def _duration(hours: float) -> str:
    if hours < 1:
        return f"About {max(60 * hours, 1):.0f} min"
    text = f"About {hours:.1f} hours" if hours < 10 else f"About {hours:,.0f} hours"
    return f"{text} ({hours / 24:,.1f} days)" if hours > 48 else text


def _label(name: str, check: dict[str, Any]) -> str:
    return check.get("precision", CHECKS[name])


def _field(title: str, text: str, indent: int = 10) -> str:
    first, later = f"{title:{indent}}", " " * indent
    lines = textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
    return "\n".join(lines) or title
