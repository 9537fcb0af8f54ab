"""Runs the doctor's checks, with the most important first, since time may run out."""

import functools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.round_trip import coding_faults
from compressai_runner.config.loading import load_config
from compressai_runner.data.workers import cores
from compressai_runner.doctor.device import describe_device
from compressai_runner.doctor.parts import REST, UPDATE, Multiplications, PartTimes
from compressai_runner.doctor.probes import WARM_UP_STEPS, Activations, StopAt, Stopwatch
from compressai_runner.doctor.report import SPEEDUPS, Report, Status
from compressai_runner.doctor.samples import HELD_OUT
from compressai_runner.doctor.trial import Trials
from compressai_runner.doctor.workload import Load, estimate, loads_of
from compressai_runner.store.checkpoint import read_checkpoint
from compressai_runner.support.errors import InputError, describe, is_out_of_memory
from compressai_runner.support.files import write_json
from compressai_runner.training.engine import Engine
from compressai_runner.training.step.speedups import Speedups, choose_speedups, has_bf16

Check = dict[str, Any]


def run_checks(source: str | None, overrides: Sequence[str], report: Report, folder: Path) -> bool:
    """Run the checks that `report` lacks, and save it in `folder`. Return False if one raised."""
    config = load_config(source or "quickstart", overrides, dry_run=False)
    report["machine"]["cores"] = cores()
    report["device"] = device = describe_device(config.data["engine"]["device"])
    write_json(folder / "report.json", report)
    if device["type"] is None:
        return True
    if not source and device["type"] == "cuda":  # the quick start would leave a GPU idle
        config = load_config("gpu", overrides, dry_run=False)
    return _Checks(loads_of(config), report, folder, estimates=bool(source)).run()


def _is_waiting(check: Check) -> bool:
    return check["status"] == Status.NOT_TRIED and "note" not in check


class _Checks:
    """Runs the checks on the config's largest training batch, and saves the report after each."""

    def __init__(self, loads: list[Load], report: Report, folder: Path, estimates: bool) -> None:
        self.loads, self.report, self.estimates = loads, report, estimates
        self.file, self.checks = folder / "report.json", report["checks"]
        load = max(loads, key=lambda each: each.pixels_in_a_batch)
        data = load.config.data
        engine = Engine(**data["engine"] | {"device": report["device"]["torch_name"]})
        batches = data["steps"] * data["accumulate"] if "steps" in data else load.steps
        #: What the real run would ask for.
        self.wanted = choose_speedups(engine, round(batches) if batches else None, {})
        self.device, self.names_precision = engine.device, engine.config.precision != "auto"
        automatic = None if self.names_precision else self.wanted.precision
        self.trials = Trials(load, str(engine.device), automatic, folder)
        report["model"] = report["model"] or {
            "type": data["model"]["type"],
            "batch_size": self.trials.batch_size,
            "crop": load.loader["crop"],
        }

    def run(self) -> bool:
        """Run each check that is still waiting. Return False as soon as one raises."""
        used = [key for key in SPEEDUPS if self.wanted.uses(key)]
        for key in SPEEDUPS:
            self.checks[key].setdefault("used", key in used)
        self.checks["precision"]["precision"] = self._half_precision()
        if self.device.type == "cpu":
            self.checks["graph"]["note"] = "it needs a GPU"
        functions = {"plain": self._plain, "resume": self._resume, "round_trip": self._round_trip}
        functions["parts"] = self._parts
        self.checks["parts"]["used"] = False  # so that a failure to measure them is no problem
        functions |= {key: functools.partial(self._speedup, key) for key in SPEEDUPS}
        quick = [key for key in used if key != "compile"]
        for name in ["plain", *quick, "resume", "round_trip", "parts", *used, *SPEEDUPS]:
            if self._no_step_runs():
                break
            if _is_waiting(self.checks[name]) and not self._attempt(name, functions[name]):
                return False
        self._save()
        return True

    def _half_precision(self) -> str:
        """Return the run's half precision, or else the one that would suit this device."""
        if self.wanted.precision != "fp32":
            return self.wanted.precision
        return "fp16" if self.device.type == "cuda" and not has_bf16(self.device) else "bf16"

    def _no_step_runs(self) -> bool:
        failed = any(check["status"] == Status.FAILS for check in self.checks.values())
        return failed and not self.trials.run_folder().last.exists()

    def _attempt(self, name: str, function: Callable[[], Check]) -> bool:
        check = self.checks[name]
        check["status"] = Status.RUNNING
        self._save()
        try:
            check |= function()
        except Exception as error:
            if name == "plain" and isinstance(error, InputError):
                raise
            if not is_out_of_memory(error):
                check["note"] = describe(error)
                return False  # the supervisor marks what was running as failed
            check |= self._out_of_memory()
        finally:
            self._save()
        return True

    def _out_of_memory(self) -> Check:
        """Return the result of a check that ran out of memory.

        It is no failure while half precision is still to be tried, since the batch may be too large
        only for float32.
        """
        half = self.checks["precision"]
        if half["used"] and _is_waiting(half):
            return {"status": Status.NOT_TRIED, "note": "this batch does not fit in float32"}
        cure = "Lower the batch_size, and raise `accumulate` by the same factor"
        return {"status": Status.FAILS, "note": f"out of memory. {cure}"}

    def _save(self) -> None:
        self.report["estimate"] = self._estimate() if self.estimates else None
        write_json(self.file, self.report)

    def _so_far(self) -> Speedups:
        """Return the run's speed-ups, without those that have failed or are still to be checked."""
        speedups = self.wanted
        for key in SPEEDUPS:
            check = self.checks[key]
            if not check["used"] or check["status"] == Status.FAILS or _is_waiting(check):
                speedups = speedups.without(key)
        return speedups

    def _time(self, speedups: Speedups, **probes: Any) -> tuple[Check, dict[str, Any] | None]:
        """Time a trial run. Return the measurements, and run.json's record of the speed-ups."""
        stopwatch = Stopwatch()
        folder = self.trials.train(speedups, {"stopwatch": stopwatch, **probes})
        self.report["model"] |= stopwatch.model
        return stopwatch.measured, folder.read_record().get("engine")

    def _plain(self) -> Check:
        activations = Activations()
        is_cut = self.trials.batch_size < self.trials.load.loader["batch_size"]
        probes = {"activations": activations} if is_cut else {}
        measured, engine = self._time(Speedups(), **probes)
        self.report["warnings"] = self.trials.warnings()  # those of the model check
        for key in (*SPEEDUPS, "parts"):
            if engine is None and not (key == "precision" and self.names_precision):
                self.checks[key] |= {"used": False, "note": "the runner has its own train_step"}
        return {"status": Status.WORKS, **measured, "activation_bytes": activations.bytes}

    def _speedup(self, key: str) -> Check:
        """Time a speed-up on top of the earlier ones, and report the error that the run found."""
        check = self.checks[key]
        measured, engine = self._time(replace(self._so_far(), **{key: check.get(key, True)}))
        checks = engine["checks"] if engine else {}
        finding = checks.get(key, {})
        found = {name: finding[name] for name in ("loss", "gradient", "layer") if name in finding}
        if not (problem := finding.get("problem")):
            if key == "graph" and (problem := checks["update_graph"]["problem"]):
                found["note"] = f"but not for the update: {problem}"
            return {"status": Status.WORKS, **measured, **found}
        if key == "precision" and self.names_precision and check["used"]:
            return {"status": Status.DIFFERS, "note": problem, **measured, **found}
        return {"status": Status.DROPPED, "used": False, "note": problem, **found}

    def _resume(self) -> Check:
        """Check that a run that is stopped halfway and resumed ends exactly as an unbroken one."""
        start, speedups = self.trials.run_folder(), self._so_far()
        # On a GPU, the stop must fall among replays, and the resumed run must get to its own.
        steps = 1 if self.device.type == "cpu" else WARM_UP_STEPS["cuda"] // 2
        halfway = start.read_record()["step"] + steps
        ends = []
        for name, stops in {"whole": [], "stopped": [halfway]}.items():
            shutil.copytree(start.path, self.trials.run_folder(name).path)
            for step in [*stops, halfway + steps]:
                folder = self.trials.train(speedups, {"stop": StopAt(step)}, name)
            saved = read_checkpoint(folder.last)
            ends.append(tree_leaves([saved["models"], saved["optimizers"]]))
            shutil.rmtree(folder.path)
        pairs = [pair for pair in zip(*ends, strict=True) if isinstance(pair[0], torch.Tensor)]
        if not all(torch.equal(*pair) for pair in pairs):
            note = (
                "it ends otherwise than an unbroken run. The model may keep state outside its "
                "state_dict, or use a kernel that is not deterministic"
            )
            return {"status": Status.DIFFERS, "note": note}
        note = "the weights are bit for bit those of an unbroken run"
        return {"status": Status.WORKS, "note": note}

    def _round_trip(self) -> Check:
        if not self.report["model"]["has_codec"]:
            return {"status": Status.NOT_TRIED, "note": "the task has no codec()"}
        runner = self.trials.score()
        codec = runner.task.codec()
        if not codec.writes_bytes:
            return {"status": Status.NOT_TRIED, "note": "the model has no compress()"}
        # A model this new has latents of zero, which any coder gets right. This enlarges them.
        if faults := coding_faults(codec) if isinstance(codec, LearnedCodec) else []:
            status = Status.FAILS if any(fault.fatal for fault in faults) else Status.DIFFERS
            return {"status": status, "note": faults[0].text}
        result = runner.results["infer"]["results"]
        encoding, decoding = (1000 * result[f"{way}_time"][0] for way in ("encoding", "decoding"))
        size = "{}x{}".format(*HELD_OUT)
        note = f"{size} pixels are encoded in {encoding:,.0f} ms and decoded in {decoding:,.0f} ms"
        return {"status": Status.WORKS, "note": note, "encode_ms": encoding, "decode_ms": decoding}

    def _parts(self) -> Check:
        """Share out the plain layers' multiplications, and the time of a step that runs Python."""
        counts, times = Multiplications(), PartTimes()
        step = self.trials.run_folder().read_record()["step"] + 1
        plain = Speedups(self._so_far().precision)  # the fast layers multiply more, or unseen
        self.trials.train(plain, {"counts": counts, "stop": StopAt(step)})
        self._time(self._so_far().without("graph").without("compile"), times=times)
        spans, pixels = times.milliseconds(), self.trials.pixels_in_a_step / self.trials.accumulate
        names = [name for name in counts.macs | spans if name not in (REST, UPDATE)]
        parts = {name: {"ms_per_step": spans.get(name, 0.0)} for name in (*names, REST, UPDATE)}
        for name, macs in counts.macs.items():
            parts[name]["kmacs"] = macs / pixels / 1000
        return {"status": Status.WORKS, "parts": parts}

    def _estimate(self) -> dict[str, Any] | None:
        used = [self.checks["plain"], *(c for k in SPEEDUPS if (c := self.checks[k])["used"])]
        timed = [check for check in used if "ms_per_step" in check]
        if not timed or any(check["status"] == Status.FAILS for check in used):
            return None
        growth = self.trials.load.loader["batch_size"] / self.trials.batch_size - 1
        missing = growth * (self.checks["plain"].get("activation_bytes") or 0)
        found = estimate(self.loads, timed[-1], self.trials.pixels_in_a_step, missing)
        if timed[-1] is not used[-1]:
            found["notes"].append("Not all of the run's speed-ups were timed, so it may be faster.")
        return found
