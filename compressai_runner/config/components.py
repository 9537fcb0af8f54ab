"""Every built-in component, by the name that a config gives as `type`."""

from compressai_runner.config.registry import Registry

MODELS = Registry("model", {}, compressai="MODELS")
TASKS = Registry(
    "task",
    {
        "image": "tasks.image:ImageTask",
        "variable_rate": "tasks.variable_rate:VariableRateTask",
        "video": "tasks.video:VideoTask",
    },
    supplied=("model", "models"),
)
LOSSES = Registry(
    "loss",
    {"rate_distortion": "tasks.losses:RateDistortion"},
    compressai="CRITERIONS",
    supplied=("lmbda", "distortion", "metric"),
)
DATASETS = Registry("data set", {}, compressai="DATASETS")
OPTIMIZERS = Registry(
    "optimiser",
    {name: f"optim.optimizers:{name}" for name in ("soap", "adam", "adamw", "sgd")},
    compressai="OPTIMIZERS",
    supplied=("params",),
    slot_keys=("clip", "model", "only"),
)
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
LOGGERS = Registry(
    "logger",
    {
        "aim": "loggers.aim:AimLogger",
        "comet": "loggers.comet:comet",
        "console": "loggers.console:ConsoleLogger",
        "csv": "loggers.metric_files:CsvLogger",
        "jsonl": "loggers.metric_files:JsonlLogger",
        "media": "loggers.media:MediaLogger",
        "tensorboard": "loggers.tensorboard:TensorBoardLogger",
    },
    supplied=("logdir",),
)
RUNNERS = Registry("runner", {"compression": "runners.compression:CompressionRunner"})
