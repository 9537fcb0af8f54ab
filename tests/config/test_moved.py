"""A stored config goes on in the folder where it lies."""

import shutil
from pathlib import Path

import pytest
from helpers import rows

from compressai_runner import load_config, run_config


@pytest.mark.slow
def test_a_member_of_a_renamed_study_goes_on_where_it_lies(train):
    train("name=old/a", "steps=2", "log_every=1")
    Path("runs/old").rename("runs/new")
    run_config(load_config("runs/new/a/config.yaml", ["steps=3"]))
    assert [row["step"] for row in rows("runs/new/a", per="step")] == [1, 2, 3]
    assert not Path("runs/old").exists()


@pytest.mark.parametrize(
    ("place", "root", "name"),
    [
        ("runs/study/a", "runs", "study/a"),
        ("runs/archive/study/b", "runs", "archive/study/b"),
        ("disk/runs/study/a", "disk/runs", "study/a"),
        ("disk/other/a", "disk", "other/a"),
    ],
)
def test_a_moved_config_keeps_as_much_of_its_root_and_name_as_fits(place, root, name):
    (folder := Path(place)).mkdir(parents=True)
    (folder / "config.yaml").write_text("base: quickstart\nname: study/a\nroot: runs")
    (folder / "run.json").touch(), (folder.parent / "study.json").touch()
    data = load_config(folder / "config.yaml").data
    assert (data["root"], data["name"]) == (root, name)
    assert load_config(folder / "config.yaml", ["name=new"]).folder == Path("runs/new")
    shutil.copy(folder / "config.yaml", "config.yaml")  # outside a run, it means what it says
    assert load_config("config.yaml").folder == Path("runs/study/a")
