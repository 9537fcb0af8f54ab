"""Repositories as their authors lay them out."""

import shutil
import sys
import textwrap
from pathlib import Path

import compressai.ops
import pytest
import torch
from compressai.entropy_models import GaussianConditional
from helpers import REPO, run, write_tree
from torch.utils.data import IterDataPipe

from compressai_runner import MODELS, InputError
from compressai_runner.support import cuda_on_cpu
from compressai_runner.user_code.importing import import_object, search_in
from compressai_runner.user_code.sources import source_files

pytestmark = pytest.mark.usefixtures("forget")
COUNTED = "open('ran', 'a').write('x')\nclass X: pass\n"


def load(name):
    search_in(Path.cwd())
    return import_object(name, "model")


@pytest.mark.parametrize("name", ["old.py:names", "old.names"])
def test_old_names_are_supplied_for_the_import_alone_and_listed_in_one_line(name, capsys):
    write_tree({"old.py": """
        from compressai.models.priors import GaussianConditional
        from compressai.ops import ste_round
        names = ste_round, GaussianConditional
    """})  # fmt: skip
    assert load(name) == (compressai.ops.quantize_ste, GaussianConditional)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith("compressai.models.priors.GaussianConditional, compressai.ops.ste_round")
    assert not hasattr(compressai.ops, "ste_round")


@pytest.mark.slow
@pytest.mark.parametrize("packages", [False, True])
@pytest.mark.parametrize(
    "imports",
    [
        "from ..blocks.x import X",
        "from src.blocks.x import X",
        "from blocks.x import X",
        "from .helper import X\nfrom src.blocks.x import X as Same\nassert X is Same",
        "import sys; sys.path.append('repo/src/blocks')\nimport x\nfrom ..blocks.x import X\n"
        "assert x.X is X",
    ],
)
def test_a_files_root_is_found_and_each_file_runs_once(imports, packages):
    files = {"repo/src/blocks/x.py": COUNTED, "repo/src/models/m.py": imports}
    files["repo/src/models/helper.py"] = "from ..blocks.x import X"
    folders = ("src", "src/blocks", "src/models") if packages else ()
    write_tree(files | {f"repo/{folder}/__init__.py": "" for folder in folders})
    assert load("repo/src/models/m.py:X") is load("repo/src/blocks/x.py:X")
    assert Path("ran").read_text() == "x"


def test_a_file_that_its_package_imports_runs_once():
    write_tree({"repo/models/__init__.py": "from .net import X", "repo/models/base.py": ""})
    write_tree({"repo/models/net.py": f"from . import base\n{COUNTED}"})
    assert load("repo/models/net.py:X").__module__ == "models.net"
    assert Path("ran").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["models/net.py:X", "models.net.X"])
@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ("\nimport not_installed", r"base.py:2: No module named 'not_installed'. Install it"),
        ("\n\ndef f(:", r"SyntaxError at .*base.py:3"),
        ("import os\nos.nothing", r"AttributeError at .*base.py:2: .*nothing"),
        ("raise SystemExit(2)", r"base.py:1.*__main__"),
        ("from compressai.layers import Nothing", r"base.py:1.*Nothing.*Neither the installed"),
    ],
)
def test_a_failed_import_gives_its_real_cause_and_line(name, base, cause):
    write_tree({"models/net.py": "from .base import X", "models/base.py": base})
    with pytest.raises(InputError, match=cause):
        load(name)


FORK = {
    "repo/compressai/__init__.py": "from compressai import layers, models",
    "repo/compressai/layers/__init__.py": "from .own import Own",
    "repo/compressai/layers/own.py": "class Own: pass",
    "repo/compressai/models/__init__.py": "from .mine import Mine",
    "repo/compressai/models/utils.py": "conv = 'the fork has changed it'",
    "repo/compressai/models/mine.py": """
        from compressai.ans import RansDecoder
        from compressai.entropy_models import GaussianConditional
        from compressai.layers import Own
        from .utils import conv

        class Mine:
            parts = RansDecoder, GaussianConditional, Own, conv

            def later(self):
                from compressai.layers import Own
                return Own
    """,
}


@pytest.mark.parametrize("name", ["compressai/models/mine.py:Mine", "compressai.models.mine.Mine"])
def test_a_model_inside_a_fork_gets_the_forks_modules_and_the_installed_coder(name, monkeypatch):
    write_tree(FORK)
    monkeypatch.chdir("repo")
    mine = load(name)
    decoder, conditional, own, conv = mine.parts
    assert (decoder, conditional) == (compressai.ans.RansDecoder, GaussianConditional)
    assert conv == "the fork has changed it" and mine().later() is own
    assert sys.modules["compressai"] is compressai and not hasattr(compressai.layers, "Own")
    assert set(source_files(mine)) == {name.removeprefix("repo/") for name in FORK}


@pytest.mark.parametrize("is_first", [False, True])
def test_a_fork_may_register_a_data_pipe_that_the_installed_release_does(is_first, monkeypatch):
    """torch_geometric's `functional_transform` is this decorator, after an import of seconds."""
    monkeypatch.setattr(IterDataPipe, "functions", {})
    pipe = """
        from torch.utils.data import IterDataPipe, functional_datapipe
        Sample = functional_datapipe("random_sample")(type("Sample", (IterDataPipe,), {}))
    """
    write_tree(FORK | {"repo/compressai/transforms.py": pipe})
    write_tree({"repo/compressai/__init__.py": "from compressai import models, transforms"})
    steps = [lambda: exec(textwrap.dedent(pipe)), lambda: load("repo/compressai/models/mine.py")]
    for step in steps[::-1] if is_first else steps:
        step()
    assert sys.modules["compressai_fork"].transforms.Sample
    assert list(IterDataPipe.functions) == ["random_sample"]


OLD_BUILD = r"src/coder/_ext.cpython-38-x86_64-linux-gnu.so was built for another Python"
KERNEL = """
from torch.utils.cpp_extension import load
try:
    kernel = load("attention", ["attention.cpp", "attention_kernel.cu"])
except Exception:
    raise RuntimeError("Could not load the extension")
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("from ._ext import encode", OLD_BUILD),
        ("from . import _ext", OLD_BUILD),
        ("def build():\n    from coder._ext import encode\nfrom . import other", OLD_BUILD),
        ("from . import _other", r"cannot import name '_other' [^.]*\S*$"),
        (KERNEL, "Could not load the extension. It compiles a CUDA kernel, and .* no GPU"),
    ],
)
def test_compiled_code_that_cannot_run_here_is_named_as_the_cause(source, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "built")
    files = ["_ext.cpython-38-x86_64-linux-gnu.so", "__init__.py", "other.py"]
    write_tree({f"src/coder/{name}": "" for name in files} | {"src/coder/net.py": source})
    write_tree({"attention.cpp": "", "attention_kernel.cu": ""})
    with pytest.raises(InputError, match=cause):
        MODELS.build("src/coder/net.py:build", "model")


def test_python_started_in_a_fork_still_finds_the_installed_compressai():
    write_tree(FORK)
    script = (
        "import compressai_runner, importlib.util as u; print(u.find_spec('compressai').origin)"
    )
    assert run([sys.executable, "-c", script], cwd="repo").stdout.strip() == compressai.__file__


def test_two_repositories_with_one_package_name_are_told_apart():
    for repo in "ab":
        write_tree({f"{repo}/models/__init__.py": "", f"{repo}/models/base.py": f"X = {repo!r}"})
        write_tree({f"{repo}/models/net_{repo}.py": "from .base import X"})
    assert load("a/models/net_a.py:X") == "a"
    with pytest.raises(InputError, match=r"'models' is loaded from .*a/models.* one command"):
        load("b/models/net_b.py:X")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there, CUDA is left alone")
def test_cuda_by_name_stays_on_the_cpu_while_a_model_is_imported_and_built(capsys, monkeypatch):
    monkeypatch.setattr(cuda_on_cpu, "_warned", [])
    write_tree({"fixed.py": """
        import torch
        torch.cuda.set_device(0)
        TABLE = torch.ones(2, device="cuda:0")

        def build():
            layer = torch.nn.Linear(2, 2).cuda().to("cuda").to(torch.device("cuda", 0))
            layer.table = (TABLE.to(device="cuda") + TABLE.type(torch.cuda.FloatTensor)).cuda()
            return layer
    """})  # fmt: skip
    assert MODELS.build("fixed.py:build", "model").table.tolist() == [2, 2]
    assert capsys.readouterr().err.count("fixed.py asks for CUDA by name") == 1
    with pytest.raises((RuntimeError, AssertionError)):
        torch.ones(1, device="cuda")


def test_the_source_files_are_those_that_the_model_imports():
    shutil.copytree(REPO / "tests/papers/repository", "paper")
    write_tree({"paper/train.py": "raise SystemExit"})
    found = source_files(load("paper/src/models/net.py:Net"))
    every = {file.relative_to("paper").as_posix() for file in Path("paper").rglob("*.py")}
    assert set(found) == every - {"train.py"}
