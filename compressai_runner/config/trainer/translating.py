"""Translates a config of CompressAI-Trainer into ours. docs/start/migrating.md has the table."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compressai_runner.config.components import OPTIMIZERS
from compressai_runner.config.reading import Layer
from compressai_runner.config.schema import EngineConfig, Schema
from compressai_runner.config.trainer import composing
from compressai_runner.config.trainer.keys import NO_COUNTERPART, Keys
from compressai_runner.support.errors import InputError

Spec = dict[str, Any]

_SECTIONS = {"model": "model and hp", "task": "criterion", "loaders": "dataset"}
_SECTIONS |= {"optimizers": "optimizer", "schedulers": "scheduler", "callbacks": "engine.callbacks"}
_SECTIONS |= {"epochs": "engine.num_epochs", "engine": "misc", "seed": "misc", "name": "exp"}
_FLIPS = {"RandomHorizontalFlip": "hflip", "RandomVerticalFlip": "vflip"}
_OWN_RUNNER = (
    "a runner of your own has to be ported: see docs/start/migrating.md#a-runner-of-your-own."
)
RESUMES = (
    "the Trainer's optimiser state cannot be loaded. Set it to null, and give the file as "
    "paths.model_checkpoint to start from its weights."
)


def layer_of(file: Path, overrides: Iterable[str]) -> tuple[Layer, list[str]]:
    """Return the config after Hydra's overrides, and those overrides that are of our own keys."""
    texts = list(overrides)
    ours = [text for text in texts if _is_ours(text.partition("=")[0])]
    keys = composing.read(file, [text for text in texts if text not in ours])
    data = translate(keys)
    if keys.refused:
        by_reason: dict[str, list[str]] = {}
        for key, refusal in keys.refused.items():
            by_reason.setdefault(refusal.reason, []).append(key)
        lines = (f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
        raise InputError("\n  ".join([f"{file} cannot be translated:", *lines]))
    origins = {key: f"{file}, translated from {theirs}" for key, theirs in _SECTIONS.items()}
    return Layer(data, origins | {"": f"{file}, translated"}), ours


def defaults_from(folder: Path, with_loss: bool) -> Layer:
    """Return the model of the run in a folder and perhaps its loss, as far as they translate."""
    keys = composing.read(folder / composing.STORED)
    data = translate(keys)
    lost = {key.partition(".")[0] for key in keys.refused}
    found = {} if lost & {"model", "hp"} else {"model": data["model"]}
    if with_loss and "criterion" in lost:
        raise InputError(f"the loss of {folder} has no counterpart here. Set task.lmbda.")
    if with_loss:
        found["task"] = {key: value for key, value in data["task"].items() if key != "pad_mode"}
    return Layer(found, dict.fromkeys(found, str(folder / composing.STORED)))


def _is_ours(key: str) -> bool:
    """Tell our overrides from Hydra's. Both tools have a `model`, an `engine` and a `runner`."""
    section, _, rest = key.partition(".")
    if section == "engine":
        return rest in EngineConfig.model_fields
    if section == "model":
        return rest not in ("", "name")
    return section != "runner" and section in (*Schema.model_fields, "base")


def translate(keys: Keys) -> Spec:
    """Return our settings for the same training. What has no place in them is in `keys.refused`."""
    engine, misc, paths, runner = keys["engine"], keys["misc"], keys["paths"], keys["runner"]
    runner.expect("type", "ImageCompressionRunner", _OWN_RUNNER)
    runner["inference"].expect("skip_compress", False)
    runner["inference"].expect("skip_decompress", False)
    engine.expect("check", False, "leave it out, and add --dry-run.")
    paths.expect("checkpoint", None, RESUMES)
    name, repo = keys["exp"].take("name"), keys["env"]["aim"].take("repo")
    if "://" in str(repo) and str(repo) not in keys.typed:
        paths.refuse("aim", repo, "to send the logs to that server, name it: ++paths.aim=ADDRESS.")
    callbacks, schedulers = _callbacks(engine["callbacks"], keys["scheduler"])
    data = {
        "name": name,
        "root": paths.take("runs_root", "runs"),
        "seed": misc.take("seed"),
        "epochs": engine.take("num_epochs", 1),
        "model": {"type": _registered(keys["model"], "name"), **keys["hp"].rest()},
        "task": _task(keys["criterion"]),
        "loaders": {name: _loader(name, keys["dataset"][name]) for name in keys["dataset"]},
        "optimizers": _optimizers(keys["optimizer"]),
        "schedulers": {"net": None} | schedulers,
        "callbacks": callbacks,
        "loggers": {"aim": {"repo": repo, "experiment": name}},
        "init_from": paths.take("model_checkpoint"),
        "engine": {
            "device": misc.take("device"),
            "precision": "fp32",
            "compile": misc.take("compile", False),
        },
        "divergence": {"rollback": False},
    }
    # The rest of these says where the Trainer writes, what it shows, and where it once ran.
    keys.skip("paths", "env")
    keys["hydra"].skip("run", "sweep", "output_subdir", "searchpath")
    engine.skip("logdir", "verbose", "valid_loader", "valid_metric", "minimize_valid_metric")
    engine["loggers"]["tensorboard"].skip("logdir")
    misc["cudnn"].skip("benchmark", "deterministic")
    runner.skip("meters")
    keys.refuse_rest()
    return data if name else {key: value for key, value in data.items() if key != "name"}


def _registered(keys: Keys, name: str = "type", default: str | None = None) -> Any:
    """Take a component's name. The Trainer only looks it up, while we would import `a.b`."""
    value = keys.take(name, default)
    if value is None:
        keys.refuse(name, None, "it is not set. Give it, as ++KEY=VALUE.")
    elif "." in str(value) and str(value) not in keys.typed:
        keys.refuse(name, value, "it would be imported. If you trust it, give it as ++KEY=VALUE.")
    return value


def _task(criterion: Keys) -> Spec:
    kind, lmbda = _registered(criterion), criterion.take("lmbda", 0.01)
    task: Spec = {"type": "image", "pad_mode": "zeros"}
    if kind == "RateDistortionLoss":
        task["distortion"] = criterion.take("metric", "mse")
        criterion.expect("return_type", "all")
    else:
        task["loss"] = {"type": kind, **criterion.rest()}
    if isinstance(lmbda, int | float) and math.isfinite(lmbda):
        task["lmbda"] = lmbda
    else:
        criterion.refuse("lmbda", lmbda, "it must be one number, as in ++criterion.lmbda=0.013.")
    return task


def _optimizers(optimizer: Keys) -> Spec:
    optimizer.expect("type", "net_aux")
    found = {}
    for name in ("net", "aux"):
        kind, arguments = _registered(optimizer[name], default="Adam"), optimizer[name].rest()
        if kind in ("Adam", "AdamW", "SGD"):  # ours are torch's, with fewer arguments
            arguments = {"lr": 1e-3} | arguments
            if not arguments.keys() <= {*(OPTIMIZERS.defaults(kind) or ())}:
                kind = f"torch.optim.{kind}"
        found[name] = {"type": kind, **arguments}
    found["net"]["clip"] = optimizer["grad_clip"].take("max_norm") or 0
    return found


def _callbacks(callbacks: Keys, scheduler: Keys) -> tuple[Spec, Spec]:
    """Return our callbacks, and those schedulers that one of Catalyst's callbacks steps."""
    found, schedulers = {}, {}
    for number in callbacks:
        each = callbacks[number]
        kind, loader, metric = each.take("type"), each.take("loader_key"), each.take("metric_key")
        monitor = f"{loader}.{metric}" if loader else None
        ranking = {"monitor": monitor, "mode": "min" if each.take("minimize", True) else "max"}
        if kind == "SchedulerCallback":
            name = str(each.take("scheduler_key"))
            schedulers[name] = _scheduler(scheduler[name], each.take("mode"), monitor)
        elif kind == "CheckpointCallback" and "best" not in found:
            found["best"] = ranking | {"top_k": each.take("topk", 1)}
            each.expect("load_best_on_end", False)
            if "paths.checkpoint" not in each.refused:
                each.expect("resume_runner", None, RESUMES)
            each.skip("resume_runner", "logdir", "mode", "save_last", "save_best")
        elif kind == "EarlyStoppingCallback" and "early_stop" not in found:
            limits = {"patience": each.take("patience"), "min_delta": each.take("min_delta", 1e-6)}
            found["early_stop"] = ranking | limits | {"restore_best": False}
        else:
            each.skip(*each)
            callbacks.refuse(number, kind, f"{kind}: {NO_COUNTERPART}")
    return found, schedulers


def _scheduler(keys: Keys, mode: Any, monitor: str | None) -> Spec:
    spec = {"type": _registered(keys), **keys.rest()}
    spec["interval"] = "step" if mode == "batch" else "epoch"
    if spec["type"] == "ReduceLROnPlateau":
        spec |= {"monitor": monitor, "mode": spec.get("mode", "min")}
    lengths: Any = spec.get("epochs"), spec.get("steps_per_epoch")
    if spec["type"] == "OneCycleLR" and all(isinstance(each, int) for each in lengths):
        # Otherwise it would be given the run's steps, also where it is stepped once in an epoch.
        spec["total_steps"] = spec.get("total_steps") or math.prod(lengths)
    return spec


def _loader(name: str, dataset: Keys) -> Spec:
    trains, loader = str(name).startswith("train"), dataset["loader"]
    spec = _source(dataset) | _transforms(dataset["transforms"], trains)
    spec |= {"batch_size": loader.take("batch_size", 1), "workers": loader.take("num_workers", 0)}
    loader.expect("drop_last", False)
    shuffles = loader.take("shuffle")
    if trains and not shuffles:
        loader.refuse("shuffle", shuffles, "training images are always shuffled here. Set it.")
    if trains and "crop" not in spec:
        spec["crop"] = spec.get("dataset", {}).get("image_size")
        if not spec["crop"]:
            dataset.refuse("transforms", None, "training needs a RandomCrop here. Add one.")
    loader.skip("persistent_workers", "prefetch_factor")
    dataset.skip("settings", "meta")
    return spec | ({} if trains else {"every": 1})


def _source(dataset: Keys) -> Spec:
    kind, config = _registered(dataset), dataset["config"]
    if kind not in ("ImageFolder", "Vimeo90kDataset", "PreGeneratedMemmapDataset"):
        return {"dataset": {"type": kind, **config.rest()}}
    root, split = str(config.take("root")), str(config.take("split", "train"))
    if kind == "ImageFolder":
        return {"path": os.path.join(root, split), "split": "."}
    if kind == "PreGeneratedMemmapDataset":
        file = os.path.join(root, "training.npy" if split == "train" else "validation.npy")
        size = config.take("image_size", 256)
        return {"dataset": {"type": "patches", "path": file, "image_size": size}}
    if config.take("tuplet", 3) == 3 and os.path.exists(os.path.join(root, "sep_trainlist.txt")):
        return {"dataset": {"type": kind, "root": root, "split": split}}  # `path` would take those
    return {"path": root, "split": split}


def _transforms(transforms: Keys, trains: bool) -> Spec:
    spec: Spec = {"augment": []} if trains else {}
    for number in transforms:
        for name in transforms[number]:
            arguments = transforms[number][name]
            if name == ("RandomCrop" if trains else "CenterCrop") and "crop" not in spec:
                spec["crop"] = arguments.take("size")
            elif name in _FLIPS and trains:
                arguments.expect("p", 0.5)
                spec["augment"].append(_FLIPS[name])
            elif name != "ToTensor":
                transforms.refuse(number, {name: arguments.rest()}, f"{name}: {NO_COUNTERPART}")
    return spec
