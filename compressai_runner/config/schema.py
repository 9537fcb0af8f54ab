"""The keys of a config. Components (`type:` and arguments) are checked by their registries.

tools/reference.py makes docs/reference.md from the docstrings here, and from the components'.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from compressai_runner.support.errors import InputError, suggest

LOADER_KINDS = ("train", "valid", "infer")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _named(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


def _run_name(name: str) -> str:
    if any(not part or part[0] == "." for part in name.split("/")) or "\0" in name:
        raise ValueError("expected a folder name such as my-run (`root` says where it lies)")
    return name


Number = BeforeValidator(_not_bool)
Word = BeforeValidator(_word)
Count = Annotated[int, Number, Field(ge=1, le=10**12)]
Whole = Annotated[int, Number, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Number, Field(ge=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Component = Annotated[dict[str, Any], BeforeValidator(_named)]
Augmentation = Literal["hflip", "vflip", "transpose", "shuffle_channels"]
Phase = Annotated[Literal["all", "train", "train_valid", "infer"], Word]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Word]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class LoaderConfig(ConfigSection):
    path: str | None = None
    """A folder, searched at any depth, or one file. `sample:train` and `sample:test` are the quick
    start's photos, and `data:NAME` is a standard set.
    """
    dataset: Any = None
    """Instead of `path`: a component that gives a torch Dataset of PIL images, uint8, or floats
    from 0 to 1.
    """
    split: str | None = None
    """The side to take, of a folder that has `train/` beside `valid/` or `test/`, or Vimeo-90k's
    lists. By default, that of the loader's kind; `.` is the whole folder.
    """
    limit: Count | None = None
    """Only the first so many images."""
    crop: Annotated[int, Number, Field(ge=1, le=8192)] | None = None
    """The side of a square: random for training, central for validation."""
    batch_size: Annotated[int, Number, Field(ge=1, le=65536)] | None = None
    """For training, over all ranks together."""
    augment: Annotated[list[Augmentation], BeforeValidator(_listed)] | None = None
    """Each applies half the time."""
    workers: Annotated[int, Number, Field(ge=0, le=256)] | None = None
    """Processes that read. By default 0 for a small set, else up to 8."""
    every: Count | None = None
    """Epochs between runs of a held-out loader. All run after the last epoch."""
    cache: bool | None = None
    """Whether training reads from the decoded cache. By default, if it takes more than one pass."""
    frames: Count | None = None
    """Makes it a loader of video: so many frames in a row, or for inference the first so many of
    each clip.
    """

    @model_validator(mode="after")
    def _one_source(self) -> "LoaderConfig":
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either `path` (a folder of images) or `dataset`")
        return self


_LOADER_DEFAULTS: dict[str, dict[str, Any]] = {
    "train": {"crop": 256, "batch_size": 16, "augment": ["hflip"]},
    "valid": {"batch_size": 1, "every": 1},
    "infer": {"every": 10},
}
_NOT_FOR = {
    "train": ["every"],
    "valid": ["augment", "cache"],
    "infer": ["augment", "cache", "crop", "batch_size"],
}


def loader_kind(name: str) -> str:
    for kind in LOADER_KINDS:
        if name.startswith(kind):
            return kind
    meant = {"val": "valid", "eval": "valid", "dev": "valid"}.get(name.lower(), "infer")
    meant = name.lower() if name.lower().startswith(LOADER_KINDS) else meant
    raise InputError(
        f"a loader's name must start with train, valid or infer. Did you mean '{meant}'?",
        f"loaders.{name}",
    )


def complete_loader(name: str, spec: Mapping[str, Any]) -> LoaderConfig:
    """A loader's settings, with the defaults of its kind."""
    kind = loader_kind(name)
    given = {key: value for key, value in spec.items() if value is not None}
    if kind == "infer" and given.get("batch_size") == 1:
        del given["batch_size"]
    for key in _NOT_FOR[kind]:
        if key in given:
            raise InputError(f"{kind} loaders do not take it. Remove it.", f"loaders.{name}.{key}")
    return validate(LoaderConfig, _LOADER_DEFAULTS[kind] | given, f"loaders.{name}")


class EngineConfig(ConfigSection):
    device: Annotated[str, Word, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Precision = "auto"
    """`auto` is bf16 on a GPU that has it. `fp16` comes with a loss scaler."""
    compile: Annotated[Literal["auto"] | bool, Word] = "auto"
    """Whether `torch.compile` takes the training loss. `auto` does so for a long run on a GPU."""
    graph: bool = True
    """Whether a GPU replays the step as CUDA graphs."""
    fast_layers: bool = True
    """Whether training computes CompressAI's layers in their faster forms."""


class Settings(ConfigSection):
    """What `BaseRunner.train` takes beyond Catalyst's arguments, under its config names."""

    steps: Count | None = None
    """Optimiser steps."""
    steps_per_epoch: Count = 1000
    """Under `steps`, the interval of validation and checkpoints."""
    accumulate: Count = 1
    """Batches for each step."""
    phase: Phase = "all"
    """Which kinds of loader run. `infer` scores `last.pt` and leaves it as it is."""
    freeze: Names = []
    """Modules (`g_a`), globs (`'*.bias'`) or model names that do not train."""
    init_from: Annotated[str, BeforeValidator(str)] | None = None
    """Weights alone, from a run folder, a checkpoint of ours or of CompressAI's script, or a state
    dict.
    """
    load_from: Annotated[str, BeforeValidator(str)] | None = None
    """All state from another run, step included."""
    log_every: Count | None = None
    """Steps between rows of training metrics. By default 1 in a run of up to 1,000 steps, 10 up to
    20,000, else 100.
    """
    checkpoint_minutes: Positive = 10.0
    """The longest time between checkpoints, beside those after each epoch."""


class RunConfig(ConfigSection):
    name: Annotated[str, AfterValidator(_run_name)]
    """The run is `<root>/<name>`. By default, the config file's name."""
    root: str = "runs"
    """The folder of the runs. Aim's repo is `<root>/.aim`."""
    seed: Whole | None = None
    """`null` draws one, and turns on cuDNN's benchmark mode."""
    epochs: Count | None = None
    """Instead of `steps`: passes over the data, each rounded up to whole batches."""
    imports: Names = []
    """Modules to import first, for the names that they register."""
    runner: Component = {"type": "compression"}
    """`CompressionRunner`, or a subclass of it."""
    model: Component
    """The codec: one of CompressAI's, or your own."""
    models: dict[str, Component] = {}
    """Further models by name, for a runner or task that uses them."""
    task: Component
    """What one step computes."""
    loaders: dict[str, dict[str, Any]]
    """The data. Their names start with `train`, `valid` or `infer`, as in `infer_clic`."""
    optimizers: dict[str, Component | None] = {}
    """By name. `aux` takes the quantiles of the entropy bottlenecks."""
    schedulers: dict[str, Component | None] = {}
    """Each drives the optimiser of its name."""
    callbacks: dict[str, Component | None] = {}
    """By name, which is also the `type` unless one is given."""
    loggers: dict[str, Component | None] = {}
    """By name, which is also the `type` unless one is given."""
    engine: dict[str, Any] = {}
    """The device and the speed of the step."""
    stages: dict[str, dict[str, Any]] = {}
    """Parts of the run, by name, each with its own `steps` and overrides."""
    sweep: dict[str, Any] = {}
    """Makes the config a study: dotted keys, each with a list of values."""
    study: dict[str, Any] = {}
    """How a study is run."""


class WarmStartConfig(ConfigSection):
    parent: Any
    """The value of `study.rate` that trains in full."""
    steps: Count
    """The steps of each other rate point, which starts from the parent's weights."""
    overrides: Names = []
    """`key=value` texts for those others alone."""


class StudyConfig(ConfigSection):
    launcher: Annotated[Literal["local", "slurm"], Word] = "local"
    """Where the members run."""
    jobs: Annotated[int, Number, Field(ge=1, le=1000)] | None = None
    """How many members run at once. By default as many as there are GPUs or cores for, and on SLURM
    all.
    """
    ranks: Annotated[int, Number, Field(ge=1, le=64)] | None = None
    """A member's processes on each node, under torchrun. By default 1, or `slurm.gpus_per_node`."""
    rate: str = "task.lmbda"
    """The swept key that runs along a curve. The other keys make the variants."""
    anchors: Names = ["jpeg", "webp"]
    """`jpeg`, `webp`, `x264` and `x265` are measured on the study's own data; for video the default
    is `[x264]`. Others are what `report --anchor` takes, such as `vtm` or a result file, and apply
    to the loaders whose images they fit.
    """
    warm_start: dict[str, Any] | None = None
    """Trains one rate point in full, and fine-tunes the others from it."""
    slurm: dict[str, Any] = {}
    """Arguments of submitit's `SlurmExecutor`."""


class Schema(Settings, RunConfig):
    """A whole config."""


S = TypeVar("S", bound=ConfigSection)


def validate(schema: type[S], data: Any, prefix: str = "") -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise explain(error, prefix, list(schema.model_fields)) from None


def explain(error: ValidationError, prefix: str, keys: list[str]) -> InputError:
    """Pydantic's first complaint in the user's terms. A mistyped key explains a missing one."""
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    names = [str(p) for p in first["loc"] if "[" not in str(p) and not isinstance(p, int)]
    key = ".".join(filter(None, [prefix, *names]))
    if first["type"] == "extra_forbidden":
        return InputError(f"unknown key. {suggest(names[-1], keys)}", key)
    if first["type"] == "missing":
        return InputError("this key is required. Add it.", key)
    if first["type"] == "string_pattern_mismatch":
        return InputError(f"expected auto, cpu, cuda or cuda:N, got {first['input']!r}.", key)
    message = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    message = message.partition(", unable")[0].replace("a valid dictionary", "`key: value` pairs")
    got = "" if isinstance(first["input"], dict) else f", got {first['input']!r}"
    return InputError(f"{message}{got}.", key)
