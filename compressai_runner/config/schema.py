"""The keys of a config. Components (`type:` and arguments) are checked by their registries.

tools/reference.py makes docs/reference/keys.md from the docstrings here and the components'.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from compressai_runner.support.errors import InputError, suggest

LOADER_KINDS = ("train", "valid", "infer")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _str_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_spec(value: Any) -> Any:
    """Write a component's plain name as `{type: name}`. Anything else stays as it is."""
    return {"type": value} if isinstance(value, str) else value


def _twice(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value, value]


def _crop(value: Any) -> Any:
    """Check each side as a number, and give a square as one number, however it was written."""
    is_ambiguous = isinstance(value, str) and "x" in value.lower()  # width or height first?
    if is_ambiguous or len(sides := _twice(value)) != 2:
        raise ValueError("expected one side, or [height, width]")
    height, width = map(_SIDE.validate_python, sides)
    return height if height == width else [height, width]


def _run_name(name: str) -> str:
    if any(not part or part[0] == "." for part in name.split("/")) or "\0" in name:
        raise ValueError("expected a folder name such as my-run (`root` says where it lies)")
    return name


def _one_line(value: Any) -> str:
    if isinstance(value, dict | list) or not (words := str(value).split()):
        raise ValueError("expected text. Put it in quotes")
    return " ".join(words)


Number = BeforeValidator(_not_bool)
Word = BeforeValidator(_lower_case)
Count = Annotated[int, Number, Field(ge=1, le=10**12)]
Whole = Annotated[int, Number, Field(ge=0, lt=2**63)]
Positive = Annotated[float, Number, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Number, Field(ge=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(_str_to_list)]
Component = Annotated[dict[str, Any], BeforeValidator(as_spec)]
_SIDE: TypeAdapter[int] = TypeAdapter(Annotated[int, Number, Field(ge=1, le=8192)])
Crop = Annotated[int | list[int], BeforeValidator(_crop)]
Factors = Annotated[
    list[Annotated[float, Number, Field(ge=0.01, le=1)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_twice),
    AfterValidator(sorted),
]
Augmentation = Literal["hflip", "vflip", "transpose", "shuffle_channels"]
Phase = Annotated[Literal["all", "train", "train_valid", "infer"], Word]
Precision = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Word]


class ConfigSection(BaseModel):
    """The base of each section of a config. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class LoaderConfig(ConfigSection):
    """The settings of one entry under `loaders`."""

    path: str | None = None
    """Names the folder to read, which is searched at any depth, one file, or a text file that lists
    them. `sample:train` and `sample:test` are the quick start's photos, and `data:NAME` is a
    standard set.
    """
    dataset: Any = None
    """Names a component that builds a torch Dataset, instead of `path`. Its items are PIL images,
    samples as a file holds them, or floats from 0 to 1.
    """
    split: str | None = None
    """Selects the split of a folder that has `train/` beside `valid/` or `test/`, or that has
    the lists of Vimeo-90k or CompressAI's `VideoFolder`. The default follows the loader's kind, and
    `.` takes the whole folder.
    """
    limit: Count | None = None
    """Limits the loader to this many images, taken from the start."""
    crop: Crop | None = None
    """Crops each image to a square of this side, or to `[height, width]`: at random for training,
    and at the centre for validation.
    """
    downscale: Factors | None = None
    """Shrinks each training image before the crop, by a factor that is drawn from a range such as
    `[0.5, 0.75]`, or by one number. That weakens the JPEG artefacts in photos.
    """
    batch_size: Annotated[int, Number, Field(ge=1, le=65536)] | None = None
    """Sets the size of a batch. For training, it is the total over all ranks."""
    augment: Annotated[list[Augmentation], BeforeValidator(_str_to_list)] | None = None
    """Lists the augmentations for training. Each is applied with probability 0.5."""
    workers: Annotated[int, Number, Field(ge=0, le=256)] | None = None
    """Sets how many processes read the data. The default is 0 for a small set, else up to 8."""
    every: Count | None = None
    """Runs a validation or inference loader once in this many epochs. All of them also run after
    the last epoch.
    """
    cache: bool | None = None
    """Sets whether training reads from the cache of decoded images. By default it does if the run
    takes more than one pass over the data.
    """
    frames: Count | None = None
    """Makes this a video loader, whose samples are this many consecutive frames. A shorter clip is
    played back and forth. For inference, it takes this many frames from the start of each clip.
    """
    metrics: Names | None = None
    """Adds `lpips`, `dists`, `fid`, `kid` or `vmaf` to an inference loader's scores. Those in
    `task.distortion` are added anyway.
    """

    @model_validator(mode="after")
    def _keeps_its_shape(self) -> "LoaderConfig":
        if isinstance(self.crop, list) and "transpose" in (self.augment or ()):
            raise ValueError("`transpose` needs a square crop. Remove it from `augment`")
        return self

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
_KEYS_REFUSED_BY_KIND = {
    "train": ["every", "metrics"],
    "valid": ["augment", "cache", "downscale", "metrics"],
    "infer": ["augment", "cache", "crop", "batch_size", "downscale"],
}


def crop_sides(crop: int | list[int]) -> tuple[int, int]:
    """Return the height and the width that a loader's `crop` means."""
    height, width = _twice(crop)
    return height, width


def loader_kind(name: str) -> str:
    """Return `train`, `valid` or `infer`, whichever the loader's name starts with."""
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
    """Check a loader's settings, and return them with the defaults of its kind filled in."""
    kind = loader_kind(name)
    given = {key: value for key, value in spec.items() if value is not None}
    if kind == "infer" and given.get("batch_size") == 1:
        del given["batch_size"]
    for key in _KEYS_REFUSED_BY_KIND[kind]:
        if key in given:
            raise InputError(f"{kind} loaders do not take it. Remove it.", f"loaders.{name}.{key}")
    return validate(LoaderConfig, _LOADER_DEFAULTS[kind] | given, f"loaders.{name}")


class EngineConfig(ConfigSection):
    """The settings under `engine`: the device, the precision and the speed-ups."""

    device: Annotated[str, Word, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Selects the device: `auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Precision = "auto"
    """Sets the precision of training. `auto` uses bf16 on a GPU that supports it, and `fp16` also
    turns on a loss scaler.
    """
    compile: Annotated[Literal["auto"] | bool, Word] = "auto"
    """Sets whether the training loss is compiled with `torch.compile`. `auto` compiles it for a
    long run on a GPU.
    """
    graph: bool = True
    """Sets whether the training step is captured and replayed as CUDA graphs on a GPU."""
    fast_layers: bool = True
    """Sets whether training uses faster implementations of CompressAI's layers."""


class InitConfig(ConfigSection):
    """The settings under `init`, which say what weights a new run begins with."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    transforms: Literal["klt"] | None = None
    """Starts the model's transforms as a linear codec that is fitted to the first batches, and its
    entropy model on those latents. Weights from `init_from` or `load_from` take its place. The
    other keys here say how far the model may differ from the one in `init_from`.
    """
    key: str | None = None
    """Picks the weights under this key or prefix, such as `ema`, if the file has several sets."""
    new: Names = []
    """Lists the model's modules or globs that the file may lack, or have in another shape. Those
    then stay as initialised.
    """
    skip: Names = []
    """Lists the file's modules or globs to leave out. If the model has them, they stay as
    initialised. So does a further model that it names, such as `discriminator`.
    """
    rename: dict[str, str] = {}
    """Maps modules or keys in the file to their names in the model."""


class DivergenceConfig(ConfigSection):
    """The settings under `divergence`, which say when a run has blown up, and what it then does."""

    factor: Annotated[float, Number, Field(gt=1, allow_inf_nan=False)] | None = None
    """Counts a loss as bad at this many times its usual level. The default is 3, or 10 for a task
    that reports neither `mse` nor `psnr`. A `BaseRunner` judges its loss only if this is set.
    It also replaces the factors by which the last weights are judged.
    """
    patience: Count | None = None
    """Sets by how many the bad steps must outnumber the good ones. The default is 20, or 50 if all
    of them were skipped for NaN.
    """
    rollback: bool = True
    """Sets whether the run goes back to a healthy checkpoint. Otherwise it warns of a high loss,
    and stops for one that is not finite.
    """
    tries: Whole = 3
    """Sets how often the run goes back and trains on. After that, it goes back and stops."""


class Settings(ConfigSection):
    """The options that `BaseRunner.train` takes beyond Catalyst's, under their config names."""

    steps: Count | None = None
    """Sets the length of the run in optimiser steps."""
    steps_per_epoch: Count = 1000
    """Sets how many steps make an epoch when the run is counted in `steps`. This is the interval of
    validation and checkpoints.
    """
    accumulate: Count = 1
    """Accumulates the gradients of this many batches for each optimiser step."""
    phase: Phase = "all"
    """Selects which kinds of loader run. `infer` scores `last.pt` and does not change it."""
    freeze: Names = []
    """Lists the modules (`g_a`), globs (`'*.bias'`) or model names that are not trained."""
    init_from: Annotated[str, BeforeValidator(str)] | None = None
    """Loads only the weights, from a run folder, a checkpoint of this runner or of CompressAI's
    training script, or a state dict.
    """
    init: dict[str, Any] = {}
    """Gives the model a linear start, or allows it to differ from the one in `init_from`."""
    load_from: Annotated[str, BeforeValidator(str)] | None = None
    """Loads all the training state of another run, including its step count."""
    log_every: Count | None = None
    """Logs the training metrics once in this many steps. The default is 1 for a run of up to 1,000
    steps, 10 for up to 20,000, and otherwise 100.
    """
    checkpoint_minutes: Positive = 10.0
    """Saves a checkpoint once this many minutes have passed since the last one, in addition to the
    one after each epoch.
    """
    divergence: dict[str, Any] = {}
    """Sets when the run counts as diverged, and whether it then goes back to a checkpoint."""


class RunConfig(ConfigSection):
    """The top-level keys of a config, other than those in `Settings`."""

    name: Annotated[str, AfterValidator(_run_name)]
    """Names the run, whose folder is `<root>/<name>`. The default is the config file's name."""
    label: Annotated[str, BeforeValidator(_one_line)] | None = None
    """Names the run's curve in figures, tables and Aim, as in `Ours`. It may change later."""
    root: str = "runs"
    """Names the folder that holds the runs. Aim's repo is `<root>/.aim`."""
    seed: Whole | None = None
    """Seeds the random generators. `null` draws a seed, and lets cuDNN and the compiler choose
    kernels by timing them.
    """
    epochs: Count | None = None
    """Sets the length of the run in passes over the data, instead of `steps`. Each pass is rounded
    up to whole batches.
    """
    imports: Names = []
    """Lists modules to import first, so that the names that they register can be used."""
    runner: Component = {"type": "compression"}
    """Selects the runner, which is `CompressionRunner` or a subclass of it."""
    model: Component
    """Selects the model to train, which is one of CompressAI's or your own."""
    models: dict[str, Component] = {}
    """Adds further models by name, for a runner or task that uses them, such as `discriminator`."""
    task: Component
    """Selects the task, which defines what one step computes."""
    loaders: dict[str, dict[str, Any]]
    """Defines the data loaders. Each name starts with `train`, `valid` or `infer`, as in
    `infer_clic`.
    """
    optimizers: dict[str, Component | None] = {}
    """Defines the optimisers by name. `aux` trains the quantiles of the entropy bottlenecks."""
    schedulers: dict[str, Component | None] = {}
    """Defines the learning-rate schedulers. Each drives the optimiser of the same name."""
    callbacks: dict[str, Component | None] = {}
    """Defines the callbacks by name. The name is also the `type`, unless one is given."""
    loggers: dict[str, Component | None] = {}
    """Defines the loggers by name. The name is also the `type`, unless one is given."""
    engine: dict[str, Any] = {}
    """Sets the device, the precision and the speed-ups of the training step."""
    stages: dict[str, dict[str, Any]] = {}
    """Splits the run into named stages, each with its own `steps` and overrides."""
    sweep: dict[str, Any] = {}
    """Makes the config a study of several runs. It maps dotted keys to lists of values."""
    study: dict[str, Any] = {}
    """Sets how the runs of a study are launched and compared."""
    tune: dict[str, Any] = {}
    """Sets what the command `tune` searches. Other commands pass over it."""


class WarmStartConfig(ConfigSection):
    """The settings under `study.warm_start`."""

    parent: Any
    """Selects the value of `study.rate` whose run is trained in full."""
    steps: Count
    """Sets the steps of each other rate point, which starts from the parent's weights."""
    overrides: Names = []
    """Lists `key=value` overrides that apply only to the fine-tuned rate points."""


class StudyConfig(ConfigSection):
    """The settings under `study`. A study's runs are called its members."""

    launcher: Annotated[Literal["local", "slurm"], Word] = "local"
    """Selects whether the study's runs start on this machine or as SLURM jobs."""
    jobs: Annotated[int, Number, Field(ge=1, le=1000)] | None = None
    """Sets how many runs train at once. The default is as many as there are GPUs or cores for, and
    on SLURM all of them.
    """
    ranks: Annotated[int, Number, Field(ge=1, le=64)] | None = None
    """Sets how many processes a run has on each node, under torchrun. The default is one for each
    GPU that `slurm` asks for, and otherwise 1.
    """
    rate: str = "task.lmbda"
    """Names the swept key that varies along a rate-distortion curve. The other swept keys make the
    variants. If `task.target_bpp` is swept and lambda is not, that is the default.
    """
    anchors: Names = ["jpeg", "webp"]
    """What the curves are compared with. `jpeg`, `webp`, `x264`, `x265`, a registered codec and any
    codec with settings (`avif:20,50`) are measured on the study's own data; for video the default
    is `[x264]`. Others are what `report --anchor` takes, such as `vtm` or a result file, and apply
    to the loaders whose images they fit.
    """
    names: dict[str, Any] = {}
    """Gives variants their names in figures, tables and Aim. Each name maps to swept values, as in
    `Ours: {model.N: 32}` or `Ours: model.N=32`, or to one value that only its variant has.
    """
    baseline: Any = None
    """Selects the variant that the ablation table compares the others with, by its name, or by its
    values as in `names`. The default is the first.
    """
    across_protocols: bool = False
    """Allows video curves that differ in their intra period, frames, chroma filter or reset period
    to be compared. The report and its tables then say how they differ.
    """
    warm_start: dict[str, Any] | None = None
    """Trains one rate point in full, and fine-tunes the others from it."""
    slurm: dict[str, Any] = {}
    """Passes these arguments to submitit's `SlurmExecutor`."""


class TuneConfig(ConfigSection):
    """The settings under `tune`. The trials are launched as `study` says."""

    space: dict[str, Any] = {}
    """Maps each dotted key to a range, or to a list of values."""
    trials: Annotated[int, Number, Field(ge=1, le=1000)] = 20
    """Sets how many trials there are in all, with those of earlier commands."""
    metric: str | None = None
    """Names the metric that ranks the trials, as in `valid.psnr`, in place of
    `callbacks.best.monitor`. The default is that, or else the validation loss.
    """
    prune: bool = True
    """Sets whether trials that fall too far behind are stopped."""
    seed: Whole = 0
    """Seeds the choice of values. Each trial trains with the config's own `seed`."""


_Finite = Annotated[int | Annotated[float, Field(allow_inf_nan=False)], Number]


class RangeConfig(ConfigSection):
    """A range under `tune.space`."""

    low: _Finite
    """Sets the lowest value. The values are whole numbers unless `low`, `high`, `step` or the
    config's own value is not.
    """
    high: _Finite
    """Sets the highest value."""
    log: bool = False
    """Searches on a logarithmic scale, as suits a learning rate."""
    step: _Finite | None = None
    """Allows only `low` plus multiples of this."""

    @model_validator(mode="after")
    def _is_a_range(self) -> "RangeConfig":
        if self.low >= self.high:
            raise ValueError("`low` must be less than `high`")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("with `log`, `low` must be above 0, and there is no `step`")
        if self.step is not None and not 0 < self.step <= self.high - self.low:
            raise ValueError("`step` must be above 0, and fit between `low` and `high`")
        return self


class Schema(Settings, RunConfig):
    """A whole config."""


S = TypeVar("S", bound=ConfigSection)


def validate(schema: type[S], data: Any, prefix: str = "") -> S:
    """Validate `data` against a section's schema, and raise `InputError` if it does not fit."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise explain(error, prefix, list(schema.model_fields)) from None


def explain(error: ValidationError, prefix: str, keys: list[str]) -> InputError:
    """Turn pydantic's first error into an `InputError` that names the config key.

    An unknown key is reported first, because a mistyped key often explains a missing one.
    """
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    names = [str(p) for p in first["loc"] if "[" not in str(p) and not isinstance(p, int)]
    key = ".".join(filter(None, [prefix, *names]))
    if isinstance(own := first.get("ctx", {}).get("error"), InputError) and own.key:
        return InputError(str(own).removeprefix(f"{own.key}: "), key)  # a whole sentence already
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
