import json
import shutil
import sys
from pathlib import Path

import pytest
from curve_files import foreign, ours
from helpers import REPO, run

from compressai_runner import bd_rate
from compressai_runner.cli import main
from compressai_runner.curves.named import read_curves
from compressai_runner.curves.result.image_sets import fingerprint
from compressai_runner.curves.result.sets import SETS
from compressai_runner.media.images.reading import read_image
from compressai_runner.support.errors import InputError

KODAK = {"fingerprint": SETS["kodak"].fingerprint, "count": 24}
TECNICK = {"names": [f"RGB_OR_1200x1200_{n + 1:03}.png" for n in range(100)], "size": (1200, 1200)}
CLIC = {"names": ["alberto-montalesi-176097.png", *map(str, range(39)), "valid/zugr-108.png"]}


def test_the_list_gives_each_anchors_set_rate_and_source(capsys):
    assert main(["bdrate", "--list"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    on_kodak = ["vtm", "hm", "bpg", "av1", "jpeg", "webp", "jpeg2000", "elic", "mbt2018-ms-ssim"]
    assert {"vtm@tecnick", "vtm@clic-pro-valid", *(f"{n}@kodak" for n in on_kodak)} <= lines.keys()
    assert all("github.com/" in line for line in lines.values())
    assert " payload " in lines["mbt2018@kodak"] and " file " in lines["vtm@kodak"]


def test_an_anchor_is_found_for_the_results_images_and_says_how_surely():
    kodak = bd_rate("VTM", ours("a.json", [1] * 24, data=KODAK))
    assert (kodak.images, kodak.points[0], kodak.notes) == ("Kodak", 8, ())
    for rows, title in ((TECNICK, "Tecnick"), (CLIC, "CLIC professional validation")):
        found = bd_rate("vtm", ours("a.json", [1] * len(rows["names"]), **rows))
        assert found.images == title and "pixels could not be checked" in found.notes[0]


@pytest.mark.parametrize(
    ("anchor", "count", "rows"),
    [
        ("vtm", 3, {}),
        ("vtm@kodak", 24, {"names": [f"kodim{n + 1:02}.png" for n in range(24)]}),
        ("vtm@tecnick", 24, {"data": KODAK}),
        ("vtm@tecnick", 100, TECNICK | {"size": (600, 600)}),
        ("vtm@clic-pro-valid", 40, {}),
        ("bpg", 100, TECNICK),
    ],
)
def test_an_anchor_from_other_images_is_refused(anchor, count, rows, capsys):
    assert main(["bdrate", anchor, ours("a.json", [1] * count, **rows)]) == 2
    assert "on other images" in capsys.readouterr().err


def test_two_results_from_other_pixels_are_refused():
    with pytest.raises(InputError, match="on other images"):
        bd_rate(ours("a.json"), ours("b.json", pixels="b"))


def test_a_file_that_does_not_name_its_images_needs_the_users_word():
    with pytest.raises(InputError, match="write vtm@kodak or vtm@tecnick"):
        bd_rate("vtm", foreign("mine.json"))
    named = bd_rate("vtm@tecnick", "mine.json")
    assert "could not be checked" in named.notes[0]
    assert bd_rate("vtm", "mine.json@Tecnick").rate == named.rate
    assert bd_rate("vtm@kodak", "mine.json").rate != named.rate


def test_a_path_names_a_files_images_unless_the_user_knows_better():
    assert "on its path alone" in bd_rate("vtm", foreign("kodak/mine.json")).notes[0]
    with pytest.raises(InputError, match="FILE@SET"):
        bd_rate("vtm@tecnick", "kodak/mine.json")
    assert bd_rate("vtm", "kodak/mine.json@tecnick").images == "Tecnick"


@pytest.mark.parametrize(
    "word",
    [
        {"name": "Mine on CLIC"},
        {"meta": {"dataset": "clic"}},
        {"description": "tested on DIV2K"},
        {"dataset": "our scans"},
    ],
)
def test_a_file_that_names_other_images_is_not_taken_for_kodaks_wherever_it_lies(word):
    with pytest.raises(InputError, match="on other images"):
        bd_rate("vtm@kodak", foreign("kodak/mine.json", **word))


def test_a_title_names_the_test_images_unless_it_speaks_of_training_or_the_user_knows_better():
    found = bd_rate("vtm", foreign("a.json", name="Mine on Kodak, trained on CLIC"))
    assert found.images == "Kodak" and "its title alone" in found.notes[0]
    with pytest.raises(InputError, match=r"says only CLIC.* write vtm@clic-pro-valid\."):
        bd_rate("vtm", foreign("b.json", name="Mine on CLIC"))
    assert bd_rate("vtm", "b.json@kodak").rate == found.rate


def test_kodak_is_known_by_its_pixels(outside_data):
    files = (outside_data / "kodak").glob("*.png")
    assert fingerprint(read_image(f).digest for f in files) == KODAK["fingerprint"]


def test_every_published_file_is_read_as_it_is(outside_data):
    files = list((outside_data / "curves").glob("*/*.json"))
    assert files
    for file in files:
        (curve,) = read_curves([file])
        lists = json.loads(file.read_bytes())["results"]
        assert [p.means[curve.rate_key] for p in curve.points] == lists[curve.rate_key]
        assert curve.metrics and curve.images.grounds == "published"


@pytest.fixture
def curves(outside_data):
    if not (outside_data / "curves/lalic").is_dir():
        pytest.skip("the test data has no curves/lalic")
    return outside_data / "curves"


def test_compressais_clic_curves_are_told_from_the_validation_set_under_any_name(curves):
    shutil.copy(curves / "clic2020-professional/vtm.json", "a.json")
    shutil.copy(curves / "lalic/clicproval-lalic.json", "b.json")
    assert bd_rate("vtm", "b.json").rate == pytest.approx(-15.4, abs=0.05)
    with pytest.raises(InputError, match="on other images"):
        bd_rate("a.json", "b.json")


@pytest.mark.slow
def test_the_shipped_anchors_are_what_the_tool_makes_of_the_published_files(curves):
    done = run([sys.executable, REPO / "tools/build_anchors.py", curves, "--out", "made.json"])
    assert done.returncode == 0, done.stderr
    shipped = REPO / "compressai_runner/curves/anchors.json"
    assert Path("made.json").read_text() == shipped.read_text()
    assert bd_rate("elic", curves / "kodak/paper-elic2022_mse.json").rate == pytest.approx(0)
