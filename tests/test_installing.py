import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import tomli
from helpers import REPO, run

from compressai_runner import InputError
from compressai_runner.config.merging import preset_names
from compressai_runner.support.extras import EXTRAS, import_extra


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, unpacked as pip would."""
    folder = tmp_path_factory.mktemp("wheel")
    run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=REPO,
        check=True,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_package_with_its_data_and_licence_and_nothing_else(installed):
    package, metadata = sorted(installed.iterdir())
    assert package.name == "compressai_runner"
    assert "Apache License" in (metadata / "licenses/LICENSE").read_text()
    for name in ("py.typed", "__init__.pyi", "curves/anchors.json", "reports/page.html"):
        assert (package / name).is_file()
    assert not list(package.rglob("test_*"))


def test_the_wheel_finds_every_preset_by_name_outside_the_checkout(installed):
    script = (
        "import sys; sys.path.insert(0, sys.argv[1])\n"
        "from compressai_runner import load_config\n"
        "from compressai_runner.config.merging import preset_names\n"
        "print(load_config('quickstart').file, *preset_names(), sep='\\n')"
    )
    file, *names = run([sys.executable, "-c", script, installed], check=True).stdout.splitlines()
    assert Path(file).is_relative_to(installed) and names == preset_names()


def test_a_missing_extra_names_what_pyproject_would_install(monkeypatch):
    project = tomli.loads((REPO / "pyproject.toml").read_text())["project"]
    extras = {k: v for k, v in project["optional-dependencies"].items() if k != "dev"}
    assert extras.keys() == EXTRAS.keys()
    for extra, requirements in extras.items():
        monkeypatch.setitem(sys.modules, EXTRAS[extra][0], None)
        listed = re.escape(shlex.join(requirements))
        with pytest.raises(InputError, match=f"{extra} extra. Run: .*pip install {listed}"):
            import_extra(extra)
