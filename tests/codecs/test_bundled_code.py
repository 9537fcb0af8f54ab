"""What the reader of a bundle of somebody's own model needs."""

import shlex
from pathlib import Path

import pytest
import torch
from coding import photo, save
from habits import Plain
from helpers import write_tree

from compressai_runner import MODELS, InputError, export, load_bundle
from compressai_runner.cli import main

pytestmark = pytest.mark.usefixtures("forget")
NET = """
    from compressai.models import FactorizedPrior
    from compressai_runner import MODELS
    from parts.sizes import SIZES

    open("ran", "a").write("x")

    @MODELS.register("sent")
    class Net(FactorizedPrior):
        def __init__(self):
            super().__init__(*SIZES)
"""


@pytest.fixture(autouse=True)
def repository(in_own_folder, monkeypatch):
    monkeypatch.setattr(MODELS, "_registered", {})
    write_tree({"my code/net.py": NET, "my code/parts/sizes.py": "SIZES = 4, 6"})
    Path("my code/parts/__init__.py").touch()
    torch.save(Plain().state_dict(), "w.pth")


@pytest.fixture
def sent(untried_exports, forget):
    """A bundle with its code, whose author's files are gone."""
    export("w.pth", "b", model="my code/net.py:Net", with_code=True)
    Path("my code").rename("gone")
    Path("ran").unlink()
    MODELS._registered.clear()
    forget()
    return "b"


@pytest.mark.slow
def test_a_bundles_code_runs_only_when_its_reader_says_so(sent, capsys):
    save(photo(), "a.png")
    commands = [
        ["encode", sent, "a.png", "a.bin"],
        ["decode", sent, "a.bin", "b.png"],
        ["evaluate", sent, "--data", "a.png", "--out", "r.json"],
        ["export", sent, "--out", "again", "--with-code"],
    ]
    for command in (commands[0], *commands[2:]):
        assert main(command) == 2 and "add --run-code" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert [main([*command, "--run-code"]) for command in commands] == [0] * 4
    assert Path("ran").read_text() == "x"
    assert torch.load("again")["code"] == torch.load(sent)["code"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["../out.py", "/tmp/out.py", "a/../../out.py", "a.so", "net.py/a.py"]
)
def test_files_that_export_cannot_have_written_are_refused(sent, path):
    content = torch.load(sent)
    content["code"]["files"][path] = bytearray()
    torch.save(content, sent)
    with pytest.raises(InputError, match="no valid 'code'"):
        load_bundle(sent, run_code=True)
    assert not Path("ran").exists()


def test_a_bundle_does_not_run_on_other_code_of_the_same_name(sent):
    write_tree({"gone/parts/sizes.py": "SIZES = 4, 6  # changed"})
    export("w.pth", "other", model="gone/net.py:Net")
    with pytest.raises(InputError, match=r"its own parts/sizes.py, and another is loaded"):
        load_bundle(sent, run_code=True)


@pytest.mark.slow
def test_a_model_that_needs_more_than_its_source_is_not_exported_with_it(warm):
    Path("my code/parts/sizes.txt").write_text("4, 6")
    sizes = "SIZES = eval(open(__file__.replace('.py', '.txt')).read())"
    write_tree({"my code/parts/sizes.py": sizes})
    with pytest.raises(InputError, match=r"would not work: .*sizes.py:1: .*sizes.txt"):
        export("w.pth", "b", model="my code/net.py:Net", with_code=True)
    assert not Path("b").exists()


def test_code_with_a_password_is_not_exported_and_the_message_names_only_its_line():
    write_tree({"my code/parts/sizes.py": "SIZES = 4, 6\npassword = 'hunter22'"})
    with pytest.raises(InputError, match=r"parts/sizes\.py:2 seems to hold a password") as refusal:
        export("w.pth", "b", model="my code/net.py:Net", with_code=True)
    assert not Path("b").exists() and "hunter22" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["model.type=sent", "imports=[my code/net.py]"],
        ["model.type=net.Net", "imports=[my code/net.py]"],
        ["model.type=my code/net.py:Net"],
    ],
)
@pytest.mark.usefixtures("untried_exports")
def test_the_options_that_export_and_the_reader_are_told_work_as_printed(
    train, keys, forget, capsys
):
    train(*keys, "steps=1", "loaders.valid=null")
    export("runs/tiny", "b")
    command = ["encode", "b", save(photo(), "a.png"), "a.bin"]
    printed = [capsys.readouterr().out.rpartition(" adds ")[2]]
    for _ in range(2):
        MODELS._registered.clear()
        forget()
        assert main(command) == 2
        printed.append(capsys.readouterr().err.rpartition(" add ")[2])
        assert main([*command, *shlex.split(printed.pop(0))]) == 0
