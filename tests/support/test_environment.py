from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.support.environment import expanded, keep_private, without_values


@pytest.mark.parametrize(
    ("value", "text", "written"),
    [
        ("1", "step 1 of 10", "step 1 of 10"),
        ("data", "no data in metadata", "no data in metadata"),
        ("/", "/a/b", "/a/b"),
        ("/data", "/data/a /database /mnt/data ./data", "§/a /database /mnt/data ./data"),
        ("/data/", "in /data.", "in §."),
        ("baseline", "baseline, baselines", "§, baselines"),
    ],
)
def test_only_a_whole_path_or_a_long_word_is_replaced(value, text, written, monkeypatch):
    monkeypatch.setenv("MINE", value)
    keep_private("${env:MINE}")
    assert without_values(text, words=True) == written.replace("§", "${env:MINE}")


def test_a_word_stays_in_code_and_records(monkeypatch):
    monkeypatch.setenv("MINE", "finished")
    keep_private("${env:MINE}")
    assert without_values({"status": "finished"}) == {"status": "finished"}


def test_code_that_has_the_name_of_a_private_folder_stays(monkeypatch):
    Path("datasets").mkdir()
    monkeypatch.setenv("MINE", str(Path("datasets").absolute()))
    keep_private("${env:MINE}")
    code = "+++ b/datasets/net.py\n+from datasets import net"
    assert without_values([code, "datasets/0.png"]) == [code, "${env:MINE}/0.png"]


def test_a_short_relative_folder_is_hidden_once_it_is_absolute(monkeypatch):
    Path("a").mkdir()
    monkeypatch.setenv("MINE", "a")
    keep_private("${env:MINE}")
    assert without_values(f"a file in {Path('a').resolve()}/b") == "a file in ${env:MINE}/b"


@given(st.text("/ab. -", max_size=12))
def test_expanding_gives_back_what_was_hidden(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINE", "/a/b")
        keep_private("${env:MINE}")
        assert expanded(without_values(text)) == text
