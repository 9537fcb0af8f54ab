"""Describes and checks bundles: files with a codec's weights, tables and description."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from compressai_runner.codecs.learned.formats import bundle_file
from compressai_runner.codecs.learned.formats.bundled_code import Code
from compressai_runner.codecs.learned.formats.findings import Findings
from compressai_runner.codecs.learned.objective import Objective
from compressai_runner.config.reading import leaves
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError, from_newer_release
from compressai_runner.support.secrets import redact_tree
from compressai_runner.user_code.identity import CodeId

VERSION = 5
_TASKS = ("image", "variable_rate", "video")
# The task's keys that have a field of their own, beside `task_keys`.
_FIELDS = {"type": "task", "pad_multiple": "pad_multiple", "levels": "levels"}


class Bundle(BaseModel):
    """The content of a bundle file. docs/reference/formats.md describes each key."""

    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True)

    task: str = "image"
    model: dict[str, Any]
    pad_multiple: Annotated[int, Field(ge=1, le=1024)]
    #: The weights and coding tables, under the key at which CompressAI's own tools look for them.
    state_dict: dict[str, Tensor]
    levels: list[int] | None = None
    label: str | None = None
    step: int | None = None
    config: dict[str, Any] | None = None
    task_keys: dict[str, Any] = {}
    objective: Objective | None = None
    code: Code | None = None
    #: What identifies a model's own code, and the `code` of its points.
    trained_code: CodeId | None = None
    code_digest: str | None = None
    findings: Findings | None = None
    #: The image codec of a video model that has only inter frames.
    intra: "Bundle | None" = None

    @classmethod
    def of_task(cls, task: dict[str, Any], **others: Any) -> "Bundle":
        """Make a bundle whose `whole_task` is this one."""
        fields = {_FIELDS[key]: value for key, value in task.items() if key in _FIELDS}
        keys = {key: value for key, value in task.items() if key not in _FIELDS}
        return cls(**fields, task_keys=keys, **others)

    def whole_task(self) -> dict[str, Any]:
        """Return the task that makes the bundle's codec of its model."""
        return self.task_keys | {key: getattr(self, field) for key, field in _FIELDS.items()}

    def content(self) -> dict[str, Any]:
        """Return what to save. Raise InputError if that would give away a secret."""
        # Its codec needs these as they are, so they cannot be hidden as the model's arguments are.
        for key, value in leaves(self.task_keys, "task"):
            if redact_tree({key: without_values(value, words=True)}) != {key: value}:
                raise InputError(
                    f"{key} is a secret or is from the environment, and a bundle would hold it. "
                    "Export with --task to give it another value."
                )
        code = self.code and self.code.content()
        trained = self.trained_code and self.trained_code.model_dump()
        findings = self.findings and dict(self.findings, parts=self.findings.parts.model_dump())
        nested: dict[str, Any] = {"code": code, "trained_code": trained, "findings": findings}
        nested["objective"] = self.objective and self.objective.model_dump()
        nested["intra"] = self.intra and self.intra.content()
        return {"bundle_version": VERSION, **dict(self), **nested}


def is_bundle(content: dict[str, Any]) -> bool:
    return isinstance(content.get("bundle_version"), int)


def parse(content: dict[str, Any], path: Path) -> Bundle:
    """Validate a bundle file's content, and raise InputError if it is damaged or too new."""
    if content["bundle_version"] > VERSION or content.get("task", "image") not in _TASKS:
        raise InputError(from_newer_release(path))
    try:
        bundle = Bundle.model_validate(content)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise InputError(f"{path} has no valid '{key}'. Export it again.") from None
    if not all(
        isinstance(each.model.get("type"), str) for each in (bundle, bundle.intra or bundle)
    ):
        raise InputError(f"{path} names no model. Export it again.")
    return bundle


def _weights(bundle: Bundle) -> dict[str, Tensor]:
    of_intra = bundle.intra.state_dict if bundle.intra else {}
    return bundle.state_dict | {f"intra codec {key}": value for key, value in of_intra.items()}


def loss(path: Path, new: Bundle) -> str | None:
    """Say what is lost if `new` replaces a file: a bundle's weights, settings or code."""
    try:
        earlier = parse(content, path) if is_bundle(content := bundle_file.read(path)) else None
    except InputError:
        earlier = None
    if earlier is None:
        return "is not a bundle of this release"
    ours, theirs = _weights(new), _weights(earlier)
    if ours.keys() != theirs.keys() or not all(ours[key].equal(theirs[key]) for key in ours):
        return "is a bundle of other weights, without which its coded files cannot be decoded"
    keys = ["model", *_FIELDS.values(), "task_keys"]
    keys += [key for key in ("code_digest", "code") if getattr(earlier, key)]  # these may be added
    if other := next((key for key in keys if getattr(earlier, key) != getattr(new, key)), None):
        return f"is a bundle with another '{other}', which its coded files may need"
    return None
