"""The registries, which hold each built-in component under the name a config gives as `type`."""

from compressai_runner.config.registry import Registry
from compressai_runner.config.signatures import classes_in

MODELS = Registry(
    "model",
    {
        "lapped-dct": "models.built_in.lapped:LappedDct",
        "lapped-dct-vbr": "models.built_in.lapped:LappedDctVbr",
        "patch-discriminator": "models.built_in.discriminator:PatchDiscriminator",
    },
    compressai="MODELS",
)
"""The models that `model` and `models` can name, including those in CompressAI's registry."""
TASKS = Registry("task", classes_in("tasks", "Task"), supplied=("model", "models"))
"""The tasks that `task` can name. The runner passes `model` and `models` to one that takes them."""
LOSSES = Registry(
    "loss",
    {"rate_distortion": "codecs.learned.losses:RateDistortion"},
    compressai="CRITERIONS",
    supplied=("lmbda", "distortion", "metric"),
)
"""The losses that `task.loss` can name, including CompressAI's criteria.

The task passes `lmbda`, `distortion` and `metric` to one that takes them.
"""
DATASETS = Registry("data set", {"patches": "data.patches:Patches"}, compressai="DATASETS")
"""The data sets that a loader's `dataset` can name, including those in CompressAI's registry."""
OPTIMIZERS = Registry(
    "optimiser",
    {name: f"optim.optimizers:{name}" for name in ("soap", "adam", "adamw", "sgd")},
    compressai="OPTIMIZERS",
    supplied=("params",),
    slot_keys=("clip", "model", "only", "param_groups"),
)
"""The optimisers that `optimizers` can name, including those in CompressAI's registry.

The runner passes the parameters as the first argument. It reads `clip`, `model`, `only` and
`param_groups` itself.
"""
SCHEDULERS = Registry(
    "scheduler",
    {
        "warmup_decay": "optim.schedules:WarmupDecay",
        "plateau": "optim.schedules:plateau",
    },
    compressai="SCHEDULERS",
    supplied=("optimizer", "total_steps"),
    slot_keys=("interval", "monitor"),
)
"""The schedulers that `schedulers` can name, including those in CompressAI's registry.

The runner passes the optimiser as the first argument, and `total_steps` to one that takes it. It
reads `interval` and `monitor` itself.
"""
CALLBACKS = Registry(
    "callback",
    {
        "best": "callbacks.best:KeepBest",
        "early_stop": "callbacks.early_stop:EarlyStop",
        "ema": "callbacks.ema:Ema",
        "model_summary": "callbacks.model_summary:ModelSummary",
        "pictures": "callbacks.pictures:Pictures",
        "progress": "callbacks.progress:Progress",
        "provenance": "callbacks.provenance:Provenance",
        "rd_plot": "callbacks.rd_plot:RdPlot",
        "timer": "callbacks.timer:Timer",
    },
    supplied=("logdir",),
)
"""The callbacks that `callbacks` can name. The runner passes `logdir` to one that takes it."""
LOGGERS = Registry(
    "logger",
    {
        "aim": "loggers.aim:AimLogger",
        "comet": "loggers.comet:comet",
        "console": "loggers.console:ConsoleLogger",
        "csv": "loggers.metric_files:CsvLogger",
        "jsonl": "loggers.metric_files:JsonlLogger",
        "media": "loggers.media:MediaLogger",
        "mlflow": "loggers.mlflow_run:MlflowRun",
        "tensorboard": "loggers.tensorboard:TensorBoardLogger",
        "wandb": "loggers.wandb_run:wandb",
    },
    supplied=("logdir",),
)
"""The loggers that `loggers` can name. The runner passes `logdir` to one that takes it."""
RUNNERS = Registry("runner", {"compression": "runners.compression:CompressionRunner"})
"""The runners that `runner` can name."""
