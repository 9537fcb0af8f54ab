"""Writes what a command was asked for. Only `--force` lets it replace a file with something else.

What counts as the same thing, or as an extension of it, is for each kind of output to say, by its
`Loss`. docs/evaluate/outputs.md lists the rules.
"""

import contextlib
import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from compressai_runner.support.errors import InputError, naming
from compressai_runner.support.files import atomic_writer, locked_in_passing

#: Given the file that is there, it says what replacing it would lose, or None if nothing.
Loss = Callable[[Path], str | None]
_OTHER_CONTENT = "holds something else than this command makes"


class WouldLose(InputError):
    """An output would replace earlier work."""


@dataclass(frozen=True)
class Output:
    """A file or folder to write, by the name that the user gave. `planned` checks such names."""

    path: Path
    force: bool = False

    @property
    def is_at_stake(self) -> bool:
        """Whether something is there that could be lost."""
        is_filled = self.path.is_dir() or (self.path.is_file() and self.path.stat().st_size > 0)
        return is_filled and not self.force

    def check(self, loss: Loss) -> None:
        """Raise WouldLose if something is there, and `loss` finds that it would be lost."""
        if self.is_at_stake and (what := loss(self.path)):
            raise WouldLose(
                f"{self.path} {what}. Name another output, or add --force to replace it."
            )

    def check_written(self, file: IO[bytes], last: bytes) -> None:
        """Refuse a long file early, if the one that is there lacks the bytes last written."""

        def loss(path: Path) -> str | None:
            with path.open("rb") as earlier:
                earlier.seek(file.tell() - len(last))
                return None if earlier.read(len(last)) == last else _OTHER_CONTENT

        self.check(loss)

    @contextlib.contextmanager
    def writer(self, loss: Loss | None = None) -> Iterator[IO[bytes]]:
        """Open a file that takes the output's place after the block, if `check` passes then.

        Without a `loss`, only the same bytes may replace a file.
        """
        if self.path.is_char_device():  # such as /dev/null, which a rename would destroy
            with naming(self.path), tempfile.NamedTemporaryFile() as whole:
                yield whole
                whole.seek(0)
                with self.path.open("wb") as device:
                    shutil.copyfileobj(whole, device)
            return
        target = Path(os.path.realpath(self.path))

        def replace(new: Path, _: Path) -> None:
            with locked_in_passing(target):
                self.check(loss or (lambda old: None if _are_equal(old, new) else _OTHER_CONTENT))
                if target.exists():
                    shutil.copymode(target, new)
                os.replace(new, target)

        with atomic_writer(target, name=self.path, replace=replace) as file:
            yield file

    def write(self, content: bytes, loss: Loss | None = None) -> None:
        """Write the whole file at once, as `writer` does."""
        with self.writer(loss) as file:
            file.write(content)


def planned(paths: Sequence[Path], force: bool, inputs: Iterable[Path] = ()) -> list[Output]:
    """Return the files to write, or raise InputError for what not even `--force` allows."""
    taken = {_identity(path) for path in inputs if os.path.isfile(path)}
    files = [path for path in paths if not (os.path.exists(path) and path.is_char_device())]
    targets = (Path(os.path.realpath(path)) if os.path.islink(path) else path for path in files)
    for folder in {target.parent for target in targets}:
        check_writable(folder)
    for path in filter(os.path.exists, files):
        if not path.is_file():
            raise InputError(f"{path} is not a plain file. Name a file to write.")
        if _identity(path) in taken:
            raise InputError(f"{path} is an input too. Name another file to write.")
    return [Output(path, force) for path in paths]


def check_writable(folder: Path) -> None:
    """Raise InputError unless files can be made in a folder, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise InputError(f"{nearest} is in the way of a folder. Move it, or write elsewhere.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        message = f"cannot write in {nearest.absolute()}: {error.strerror}. Write elsewhere."
        raise InputError(message) from None


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _are_equal(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # it remembers its answers by name, size and time
    return filecmp.cmp(first, second, shallow=False)
