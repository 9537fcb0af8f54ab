"""Reads the curves in any file: our results, and other people's JSON, tables and workbooks.

The file is someone else's data. Nothing that it names is opened or imported here.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from compressai_runner.curves import table_files
from compressai_runner.curves.headings import Columns
from compressai_runner.curves.image_sets import ImageSet, claimed_in
from compressai_runner.curves.json_layouts import JsonReader
from compressai_runner.curves.result import RatePoint, Result
from compressai_runner.curves.result_file import file_content, our_result, parse_json
from compressai_runner.curves.sheets import Figures, Sheet, figures_in
from compressai_runner.support.errors import InputError

MAX_CURVES = 1000


def read_curve_file(
    path: Path, published: Mapping[str, str] = {}, columns: Columns | None = None
) -> list[Result]:
    """Read each curve in a file.

    `published` gives the data set of each well-known curve, by its `figures_digest`.
    """
    content, columns = file_content(path), columns or Columns()
    start = content[:400].decode(json.detect_encoding(content), "ignore").lstrip()
    if path.suffix.lower() == ".json" or re.match(r"\{|\[\s*[\[{]", start):
        file = parse_json(content, path)
        if isinstance(file, dict) and "format_version" in file:
            return [our_result(file, path)]
        sheets = list(JsonReader(path, columns).sheets(file))
    elif path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} cannot be read in this format. Save it as .xlsx or as CSV.")
    elif content.startswith(b"PK\3\4"):
        sheets = table_files.workbook_sheets(content, path, columns)
    else:
        sheets = table_files.text_sheets(content, path, columns)
    found = [
        (sheet, each) for sheet in sheets[:MAX_CURVES] for each in figures_in(sheet, str(path))
    ]
    if not 0 < max(len(found), len(sheets)) <= MAX_CURVES:
        raise InputError(
            f"{path} holds no curve, or over {MAX_CURVES:,}. Expected rates and qualities, as in "
            '{"bpp": [...], "psnr": [...]}. To name other keys, write --columns x=bpp,y=psnr.'
        )
    return _numbered([_curve(sheet, figures, path, published) for sheet, figures in found])


def figures_digest(means: Sequence[Mapping[str, float]]) -> str:
    """Return a digest of a curve's rates, which identifies it whatever its file is called."""
    rates = sorted(point.get("bpp") or point["bitrate"] for point in means)
    return hashlib.sha256(" ".join(f"{rate:.6g}" for rate in rates).encode()).hexdigest()[:12]


def _curve(sheet: Sheet, figures: Figures, path: Path, published: Mapping[str, str]) -> Result:
    meta = sheet.facts["meta"] if isinstance(sheet.facts.get("meta"), dict) else {}
    stated = figures.images or meta.get("dataset") or sheet.facts.get("dataset")
    about = str(sheet.facts.get("description", ""))
    known = published.get(figures_digest(figures.points))
    clues = (
        known and ImageSet(known, "published"),
        isinstance(stated, str) and claimed_in(stated, "path" if "/" in stated else "file"),
        *(claimed_in(text, "title") for text in (figures.name, sheet.about, about)),
        *(claimed_in(text, "path") for text in (path.stem, path.absolute().parent.name)),
    )
    images = next((clue for clue in clues if isinstance(clue, ImageSet)), ImageSet())
    # CompressAI's eval_model says `Inference (ans)` or `Inference (entropy estimation)`.
    about = about.lower()
    rate = "estimate" if "estimat" in about else "payload" if "(ans)" in about else "unstated"
    name = (figures.name or path.stem).encode(errors="backslashreplace").decode()
    pairs = zip(figures.points, figures.settings, strict=True)
    points = tuple(RatePoint(means, settings={"setting": text}) for means, text in pairs)
    return Result(name, str(path), points, images, rate, seed=figures.seed or None)


def _numbered(curves: list[Result]) -> list[Result]:
    """Number the curves that nothing else tells apart, so that each can be chosen by its name."""
    keys = [(curve.name, curve.images, curve.seed) for curve in curves]
    counts, seen = Counter(keys), Counter[object]()
    for place, key in enumerate(keys):
        seen[key] += 1
        if counts[key] > 1:
            curves[place] = replace(curves[place], name=f"{key[0]} {seen[key]}")
    return curves
