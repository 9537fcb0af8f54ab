"""Computes VMAF with the libvmaf filter of PyAV's FFmpeg, from one pair of frames at a time."""

import contextlib
import gc
import json
import math
import tempfile
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from compressai_runner.media.clips import pyav
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.extras import import_extra, install_command

MODEL = "vmaf_v0.6.1"
#: The shortest side that gets a score. Below it libvmaf's scores are random, and at 16 it crashes.
MIN_SIDE = 33
# In wider frames, the columns that libvmaf gets wrong are in the border that it leaves out.
_MAX_FAULTY_WIDTH = 384
# At these widths it reads memory that it has not written, which moves a score by up to 5 points.
_UNREPEATABLE_WIDTHS = (*range(49, 53), *range(81, 85))


def size_problem(width: int, height: int) -> str | None:
    """Say why frames of this size get no VMAF, or return None if they get one.

    libvmaf 3.2 gets a wavelet band's right edge wrong if its width is one more than a multiple of
    8. In a narrow frame that moves the score by up to 11 points, and not always by the same amount.
    """
    if min(width, height) < MIN_SIDE:
        return f"there is no VMAF for frames with a side under {MIN_SIDE} pixels"
    bands = [math.ceil(width / step) for step in (4, 8, 16)]
    has_wrong_edge = width <= _MAX_FAULTY_WIDTH and any(band % 8 == 1 for band in bands)
    if has_wrong_edge or width in _UNREPEATABLE_WIDTHS:
        return f"there is no VMAF, since libvmaf miscalculates frames {width} pixels wide"
    return None


def _require_libvmaf() -> Any:
    """Return PyAV.

    Raises:
        InputError: If it is not installed, or its FFmpeg was built without libvmaf.
    """
    av = import_extra("video", "vmaf")
    if "libvmaf" not in import_extra("video", module="av.filter").filters_available:
        cure = install_command("--upgrade", "--force-reinstall", "--only-binary", "av", "av")
        raise InputError(f"vmaf needs libvmaf, which this PyAV {av.__version__} lacks. Run: {cure}")
    return av


def describe() -> dict[str, str]:
    """Say which library and model compute VMAF, for result files.

    Raises:
        InputError: If PyAV or its libvmaf is missing.
    """
    av = _require_libvmaf()
    return {
        "library": f"libvmaf in PyAV {av.__version__}, FFmpeg {av.ffmpeg_version_info}",
        "network": "a support vector regression on VIF, ADM and motion",
        "weights": MODEL,
        "protocol": "of each frame's luma, at the clip's own size and bit depth",
    }


class Vmaf:
    """Measures one clip's VMAF. Use it in a `with` block: `add` each frame, and then `finish`.

    The scores come only at the end, since a frame's depends on the motion to the next one.

    Args:
        form: The format of the original and of the decoded frames.

    Raises:
        InputError: If PyAV or its libvmaf is missing.
    """

    def __init__(self, form: ClipFormat) -> None:
        self._av = _require_libvmaf()
        # FFmpeg would rescale gray on its way to the filter, which reads only the luma.
        self._form = replace(form, chroma="444") if form.chroma == "400" else form
        self._count = 0
        self._folder = tempfile.TemporaryDirectory(prefix="vmaf-")
        self._log = Path(self._folder.name) / "scores.json"
        self._is_open = True
        # The decoded frames' source, the originals' source and the sink. They keep the graph alive.
        self._ends: list[Any] = [] if size_problem(form.width, form.height) else self._connect()

    def __enter__(self) -> "Vmaf":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, original: Planes, decoded: Planes) -> None:
        """Take the next frame's Y, U and V, as whole numbers on the CPU. They are not kept."""
        self._require_open()
        if self._ends:
            self._push(self._frame(decoded), self._frame(original))
        self._count += 1

    def finish(self) -> list[float | None]:
        """End the clip.

        Returns:
            Each frame's score from 0 to 100. All are None if the format has a `size_problem`.

        Raises:
            RunError: If libvmaf's scores cannot be read, as on a full disk.
        """
        self._require_open()
        with contextlib.closing(self):
            if not (self._ends and self._count):
                return [None] * self._count
            self._push(None, None)
            self._free_graph()
            try:
                frames = json.loads(self._log.read_text())["frames"]
                return [frames[index]["metrics"]["vmaf"] for index in range(self._count)]
            except (OSError, ValueError, LookupError) as error:
                raise RunError(f"libvmaf left no scores in {self._log}: {error}") from error

    def close(self) -> None:
        """Free the filter and its temporary file, also if the clip was not finished."""
        self._is_open = False
        self._free_graph()
        self._folder.cleanup()

    def _require_open(self) -> None:
        if not self._is_open:
            raise ValueError("this clip is finished. Make a new Vmaf for the next one.")

    def _connect(self) -> list[Any]:
        graph = self._av.filter.Graph()
        graph.threads = 1
        form, layout = self._form, pyav.pixel_format(self._form)
        sources = [
            graph.add_buffer(
                width=form.width, height=form.height, format=layout, time_base=Fraction(1)
            )
            for _ in range(2)
        ]
        # Options by keyword are not parsed, so the path needs no escaping.
        vmaf = graph.add(
            "libvmaf", model=f"version={MODEL}", log_fmt="json", log_path=str(self._log)
        )
        sink = graph.add("buffersink")
        for index, source in enumerate(sources):
            source.link_to(vmaf, 0, index)
        vmaf.link_to(sink)
        graph.configure()
        return [*sources, sink]

    def _frame(self, planes: Planes) -> Any:
        frame = pyav.frame_of(planes * 3 if len(planes) == 1 else planes, self._form)
        frame.pts = self._count
        return frame

    def _push(self, decoded: Any, original: Any) -> None:
        """Run the filter on two frames, or on None for the end, and drop what it passes on."""
        self._ends[0].push(decoded)
        self._ends[1].push(original)
        with contextlib.suppress(BlockingIOError, EOFError):
            while True:
                self._ends[2].pull()

    def _free_graph(self) -> None:
        """Make the filter write its log, which it does only as it is freed.

        PyAV's graph has no method for that, and is in a reference cycle with its filters.
        """
        if self._ends:
            self._ends.clear()
            gc.collect()
