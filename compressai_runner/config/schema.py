"""The keys of a config. Components (`type:` and arguments) are checked by their registries."""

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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class LoaderConfig(Section):
    path: str | None = None
    dataset: Any = None
    split: str | None = None
    limit: Count | None = None
    crop: Annotated[int, Number, Field(ge=1, le=8192)] | None = None
    batch_size: Annotated[int, Number, Field(ge=1, le=65536)] | None = None
    augment: Annotated[list[Augmentation], BeforeValidator(_listed)] | None = None
    workers: Annotated[int, Number, Field(ge=0, le=256)] | None = None
    every: Count | None = None
    cache: bool | None = None
    frames: Count | None = None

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


class EngineConfig(Section):
    device: Annotated[str, Word, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Precision = "auto"
    compile: Annotated[Literal["auto"] | bool, Word] = "auto"
    graph: bool = True


class Settings(Section):
    """What `BaseRunner.train` takes beyond Catalyst's arguments, under its config names."""

    steps: Count | None = None
    steps_per_epoch: Count = 1000
    accumulate: Count = 1
    phase: Phase = "all"
    freeze: Names = []
    init_from: Annotated[str, BeforeValidator(str)] | None = None
    load_from: Annotated[str, BeforeValidator(str)] | None = None
    log_every: Count | None = None
    checkpoint_minutes: Positive = 10.0


class RunConfig(Section):
    name: Annotated[str, AfterValidator(_run_name)]
    root: str = "runs"
    seed: Whole | None = None
    epochs: Count | None = None
    imports: Names = []
    runner: Component = {"type": "compression"}
    model: Component
    models: dict[str, Component] = {}
    task: Component
    loaders: dict[str, dict[str, Any]]
    optimizers: dict[str, Component | None] = {}
    schedulers: dict[str, Component | None] = {}
    callbacks: dict[str, Component | None] = {}
    loggers: dict[str, Component | None] = {}
    engine: dict[str, Any] = {}
    stages: dict[str, dict[str, Any]] = {}
    # These two make a config a study. They never reach a run.
    sweep: dict[str, Any] = {}
    study: dict[str, Any] = {}


class WarmStartConfig(Section):
    parent: Any
    steps: Count
    overrides: Names = []


class StudyConfig(Section):
    launcher: Annotated[Literal["local", "slurm"], Word] = "local"
    jobs: Annotated[int, Number, Field(ge=1, le=1000)] | None = None
    ranks: Annotated[int, Number, Field(ge=1, le=64)] | None = None
    rate: str = "task.lmbda"
    anchors: Names = ["jpeg", "webp"]
    warm_start: dict[str, Any] | None = None
    slurm: dict[str, Any] = {}


class Schema(Settings, RunConfig):
    """A whole config."""


S = TypeVar("S", bound=Section)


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
