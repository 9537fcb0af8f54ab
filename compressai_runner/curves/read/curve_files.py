"""Reads the curves in any file: our results, and other people's JSON, tables and workbooks.

The file is someone else's data. Nothing that it names is opened or imported here.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.read import table_files
from compressai_runner.curves.read.grids import GridReader
from compressai_runner.curves.read.headings import SKIP, Columns, flag
from compressai_runner.curves.read.json_layouts import JsonReader
from compressai_runner.curves.read.sheets import Sheet, rows_in
from compressai_runner.curves.read.stacked import Row, stacks
from compressai_runner.curves.result.image_sets import ImageSet, claimed_in
from compressai_runner.curves.result.measures import comparable
from compressai_runner.curves.result.result import RatePoint, Result
from compressai_runner.curves.result.result_file import file_content, our_result, parse_json
from compressai_runner.curves.result.sets import SETS
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import decoded_text

MAX_CURVES = 1000
_JSON = re.compile(r"\s*(\{|\[\s*[\[{])")


def read_curve_file(
    path: Path, published: Mapping[str, str] = {}, columns: Columns | None = None
) -> list[Result]:
    """Read each curve in a file.

    `published` gives the data set of each well-known curve, by its `figures_digest`.
    """
    content, columns = file_content(path), columns or Columns()
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} cannot be read in this format. Save it as .xlsx or as CSV.")
    if content.startswith(b"PK\3\4"):
        sheets = table_files.workbook_sheets(content, GridReader(path, columns))
    elif _JSON.match(text := decoded_text(content, path)) or path.suffix.lower() == ".json":
        file = parse_json(text.encode(), path)
        if isinstance(file, dict) and "format_version" in file:
            return [our_result(file, path)]
        sheets = list(JsonReader(path, columns).sheets(file))
    else:
        sheets = table_files.text_sheets(text, GridReader(path, columns))
    curves = [curve for sheet in sheets[:MAX_CURVES] for curve in _curves(sheet, path, published)]
    if not 0 < max(len(curves), len(sheets)) <= MAX_CURVES:
        raise InputError(
            f"{path} holds no curve, or over {MAX_CURVES:,}. Expected rates and qualities, as in "
            '{"bpp": [...], "psnr": [...]}. To name other keys, write --columns x=bpp,y=psnr.'
        )
    return _numbered(curves)


def figures_digest(means: Sequence[Mapping[str, float]]) -> str:
    """Return a digest of a curve's rates, which identifies it whatever its file is called."""
    rates = sorted(point.get("bpp") or point["bitrate"] for point in means)
    return hashlib.sha256(" ".join(f"{rate:.6g}" for rate in rates).encode()).hexdigest()[:12]


def _curves(sheet: Sheet, path: Path, published: Mapping[str, str]) -> Iterator[Result]:
    """Yield a sheet's curves, whether they stand side by side or one below the other."""
    # CompressAI's eval_model says `Inference (ans)` or `Inference (entropy estimation)`.
    about = str(sheet.facts.get("description", "")).lower()
    rate = "estimate" if "estimat" in about else "payload" if "(ans)" in about else "unstated"
    for part, rows in rows_in(sheet, path):
        if len({row.codec for row in rows}) == len(rows) > 1:
            heading = next(c.heading.text for c in sheet.columns if c.heading.kind == "codec")
            warn(
                f"{path}: each row has its own `{heading}`, so each is a curve of one point. If "
                f"all are one curve, add {flag(heading, SKIP)}. If not, give each curve one name"
            )
        for own in stacks(rows, path):
            row = own[0]
            name = f"{sheet.name} {part} {row.codec}" if part else row.codec or sheet.name
            if row.codec and not row.set and claimed_in(part, "title"):  # `Kodak` over its columns
                name, row = row.codec, replace(row, set=part)
            name = " ".join(name.split()).encode(errors="backslashreplace").decode()
            points = tuple(RatePoint(comparable(r.values), (), {"setting": r.setting}) for r in own)
            if known := published.get(figures_digest([point.means for point in points])):
                images = ImageSet(known, "published")
            else:
                images = _images(sheet, row, name, path)
            yield Result(name or path.stem, str(path), points, images, rate, seed=row.seed or None)


def _images(sheet: Sheet, row: Row, name: str, path: Path) -> ImageSet:
    """Return the images that a curve's file names, by the surest of its clues."""
    meta = sheet.facts["meta"] if isinstance(sheet.facts.get("meta"), dict) else {}
    stated = row.set or meta.get("dataset") or sheet.facts.get("dataset")
    titles = name, sheet.about, str(sheet.facts.get("description", ""))
    clues = (
        isinstance(stated, str) and claimed_in(stated, "path" if "/" in stated else "file"),
        *(claimed_in(text, "title") for text in titles),
        *(claimed_in(text, "path") for text in (path.stem, path.absolute().parent.name)),
    )
    images = next((clue for clue in clues if isinstance(clue, ImageSet)), ImageSet())
    if row.count and images.standard and SETS[images.standard].count not in (None, row.count):
        return ImageSet(grounds="title", claim=f"{row.count} of {images.title}")
    return images


def _numbered(curves: list[Result]) -> list[Result]:
    """Number the curves that nothing else tells apart, so that each can be chosen by its name."""
    keys = [(curve.name, curve.images, curve.seed) for curve in curves]
    for (name, _, _), places in grouped(range(len(curves)), lambda n: keys[n]).items():
        if len(places) > 1:
            for number, place in enumerate(places, 1):
                curves[place] = replace(curves[place], name=f"{name} {number}")
    return curves
