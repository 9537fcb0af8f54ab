"""One run of a study, and what its folder says is left to do."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from compressai_runner.config.grid import Values
from compressai_runner.config.loading import Config, load_stored
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.study_record import length_of
from compressai_runner.support.errors import InputError

Need = Literal["train", "score"]


@dataclass(eq=False)
class Member:
    """One run of a study, at one point of its grid."""

    label: str
    #: The swept values other than the rate. Members that share them form one curve.
    variant: Values
    config: Config
    parent: "Member | None" = None
    #: The run outside the study that stands for it, until that has been copied in.
    copy_of: RunFolder | None = None
    #: The fingerprint of each inference loader's images, known once the member has been checked.
    images: dict[str, str] = field(default_factory=dict)
    #: The digest of each stage's code, known once a member that is to train has been checked.
    code: dict[str, str | None] = field(default_factory=dict)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.copy_of.path if self.copy_of else self.config.folder)

    @property
    def length(self) -> int:
        return length_of(self.config.data)

    @property
    def log(self) -> Path:
        return self.config.folder.parent / "logs" / f"{self.config.folder.name}.log"

    def move_to(self, name: str) -> None:
        """Give it the folder of this name in its study."""
        study = self.config.data["name"].rpartition("/")[0]
        self.config = changed(self.config, name=f"{study}/{name}")

    def stored(self) -> dict[str, Any] | None:
        """Return the settings stored in the run's folder, or None if it has no results yet."""
        folder = self.folder
        if folder.read_record() and folder.has_results and folder.config.exists():
            return load_stored(folder.config).data
        return None

    @property
    def verdict(self) -> str | None:
        """`pruned` or `diverged`, if a search has ended it so. It is then not started again."""
        record = {} if self.copy_of else self.folder.read_record()
        return None if record.get("status") == "finished" else record.get("verdict")

    def need(self) -> Need | None:
        """Return what is left to do: `train`, `score`, or None if the member is complete."""
        if self.verdict:
            return None
        data, record = self.config.data, self.folder.read_record()
        if data["phase"] != "infer" and any(name.startswith("train") for name in data["loaders"]):
            stored = self.stored() if record.get("status") == "finished" else None
            # The stored length, not the step: a run that stopped early is finished too.
            if not stored or any(stored.get(k, 0) < data.get(k, 0) for k in ("steps", "epochs")):
                return "train"
        return None if all(self._is_scored(name, record) for name in self.images) else "score"

    def _is_scored(self, loader: str, record: dict[str, Any]) -> bool:
        try:
            result = read_result(self.folder.result(loader))
        except InputError:
            return False
        step, frames = result.points[0].settings["step"], result.video.get("frames")
        same_images = result.images.fingerprint == self.images[loader]
        same_frames = frames == self.config.data["loaders"][loader].get("frames")
        return same_images and same_frames and step == record.get("step", step)


def changed(config: Config, **settings: Any) -> Config:
    """Return a copy of `config` with these top-level settings. A value of None removes its key."""
    data = config.data | settings
    return replace(config, data={k: v for k, v in data.items() if settings.get(k, 0) is not None})
