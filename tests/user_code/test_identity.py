import importlib
from pathlib import Path

import pytest
from helpers import write_tree

from compressai_runner.support.digests import short_digest
from compressai_runner.user_code import identity
from compressai_runner.user_code.reach import Name, Sources
from compressai_runner.user_code.syntax import syntax_of

NET = '''\
import torch
from torch import nn
from torch.nn import GELU as Act
from pkg import Block
from pkg.tables import BLOCKS, register
from . import settings

WIDTH = 8
if settings.WIDE:
    WIDTH = 16

def conv(n):
    return nn.Conv2d(n, n, 3)

@register("net")
class Net(nn.Module):
    """A net."""
    def __init__(self, N=WIDTH):
        lmbda = [x for x in range(3)]
        self.layers = nn.Sequential(conv(N), Act(), Block(), BLOCKS["gate"](lmbda))
    def forward(self, x):
        from pkg.late import scale
        return scale(x)

class Other(Net):
    gain = 2

def unused():
    return 3

if __name__ == "__main__":
    torch.manual_seed(1)
    lmbda, x = 0.01, 5
    model = Net(4)
    model.gain = 6
    train(Net, lmbda)
'''
FILES = {
    "pkg/net.py": NET,
    "pkg/__init__.py": "from .blocks import *\nfrom .variant import Variant\n",
    "pkg/blocks.py": "class Block:\n    depth = 1\nclass Spare:\n    depth = 7\n",
    "pkg/variant.py": "from .tables import register\n@register('v')\nclass Variant: size = 1\n",
    "pkg/settings.py": "WIDE = False\nEPOCHS = 10\n",
    "pkg/late.py": "def scale(x):\n    return x * 4\n",
    "pkg/tables.py": """\
BLOCKS = {}
def register(name):
    def add(f):
        BLOCKS[name] = f
    return add
@register("gate")
def gate(x):
    return x + 9
""",
}


def digests(files, root="Net"):
    sources = Sources(files, lambda path: files[path].encode())
    return set(sources.digests(sources.reach([Name.of("pkg/net.py", root)], files).names).values())


def edited(old, new):
    assert sum(text.count(old) for text in FILES.values()) == 1
    return {path: text.replace(old, new) for path, text in FILES.items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GELU as Act", "SiLU as Act"),
        ("WIDTH = 8", "WIDTH = 9"),
        ("if settings.WIDE", "if not settings.WIDE"),
        ("WIDE = False", "WIDE = True"),
        ("n, n, 3", "n, n, 5"),
        ("depth = 1", "depth = 2"),
        ("x * 4", "x * 5"),
        ("x + 9", "x + 8"),
        ("from pkg import Block", "from pkg import Spare as Block"),
        ("def unused", "Block.depth = 3\ndef unused"),
        ("def unused", "setattr(Net, 'forward', None)\ndef unused"),
        ("def unused", "nn.Conv2d = nn.Linear\ndef unused"),
        ("def unused", "BLOCKS.update(gate=abs)\ndef unused"),
        ("def unused", "register('gate')(abs)\ndef unused"),
        ("    return 3", "    global WIDTH\n    WIDTH = 3"),
    ],
)
def test_an_edit_to_what_a_model_rests_on_counts(old, new):
    assert digests(edited(old, new)) != digests(FILES)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""A net."""', "# no docstring"),
        ("nn.Conv2d(n, n, 3)", "(nn.Conv2d(\r\n  n, n,  # why\r\n  0x3,\r\n))"),
        ("from torch import nn", "import os, torch.nn as nn"),
        ("from pkg import Block", "from .blocks import Block, Spare"),
        ("gain = 2", "gain = 3"),
        ("return 3", "return 4"),
        ("depth = 7", "depth = 6"),
        ("size = 1", "size = 2"),
        ("EPOCHS = 10", "EPOCHS = 20"),
        ("import Variant\n", "import Variant\nfrom .blocks import Spare\n"),
        ("def unused", "@register('b')\nclass B(Net): pass\ndef unused"),
        ("0.01, 5", "0.02, 4"),
        ("manual_seed(1)", "manual_seed(2)"),
        ("model.gain = 6", "model.gain = 5"),
    ],
)
def test_comments_layout_other_variants_and_the_driver_do_not_count(old, new):
    assert digests(edited(old, new)) == digests(FILES)


def test_a_class_inside_a_function_does_not_depend_on_the_rest_of_it():
    text = "def main():\n    gain = 1\n    class Net:\n        g = gain\n    train(Net, 0.01)\n"
    first, lmbda, gain = (
        digests({"pkg/net.py": each}, "main.<locals>.Net")
        for each in (text, text.replace("0.01", "0.02"), text.replace("= 1", "= 2"))
    )
    assert first == lmbda != gain


def test_imports_in_a_ring_end():
    files = {"pkg/net.py": "from .a import *\nNet = a.b.c", "pkg/a.py": "from .net import *"}
    files["pkg/__init__.py"] = "from .a import a"
    assert len(digests(files)) == 1


TRICKY = b"""
@d
class A(B, m=1):
    def f(self, a, /, *b, c: int = 1, **k):
        return f"{a!r:>{c}} x" "y" f"{b:{c}}{c=}", u"\\U0001fae8", \\
            [i async for i in b], {**k}, a[1:, ...]
match x:
    case [1, *r] | None: pass
"""


def test_a_digest_is_the_same_in_every_release_of_python():
    """Python 3.10, 3.11 and 3.12 have each given this. Stored runs depend on it."""
    assert short_digest(syntax_of(TRICKY)) == "e2a8779c62f8"


def test_an_edit_counts_once_its_module_is_loaded_again(forget, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    write_tree({"mine.py": "class Net:\n    gain = 1\n"})
    mine = importlib.import_module("mine")
    first = identity.code_of({"model": [mine.Net()]})
    write_tree({"mine.py": "class Net:\n    gain = 22\n"})
    assert identity.code_of({"model": [mine.Net()]}) == first
    again = identity.code_of({"model": [importlib.reload(mine).Net()]})
    assert first.changed_files(again) == ["mine.py"]


def test_a_class_in_a_notebook_is_known_by_its_source_and_by_the_functions_that_it_calls(cell):
    def typed(body, helper="x", gain=1, variable=1):
        cell(f"VARIABLE = {variable}\ndef helper(x): return {helper}")
        cell(f"class Net:\n    gain = {gain}\n    def forward(self, x): return {body}")
        return identity.code_of({"model": [cell("Net()")]}).digest

    body = "helper(x) * VARIABLE"
    assert typed(body) == typed(f"{body}  # as it is") == typed(body, variable=2)
    assert len({typed(body), typed("-x"), typed(body, helper="-x"), typed(body, gain=2)}) == 4


def test_compressai_counts_if_it_was_edited_but_not_if_it_was_upgraded(monkeypatch):
    from compressai.models import ScaleHyperprior

    parts, files = {"model": [ScaleHyperprior(4, 4)]}, identity.compressai_files()
    stock = identity.code_of(parts)
    assert stock.digest is None

    def checkout(path, old, new):
        Path("edited.py").write_text(files[path].read_text().replace(old, new))
        with monkeypatch.context() as patch:
            patch.setattr(identity, "compressai_files", lambda: files | {path: Path("edited.py")})
            return identity.code_of(parts)

    path = "compressai/ops/bound_ops.py"
    edit = checkout("compressai/models/utils.py", "kernel_size // 2", "kernel_size // 3")
    assert stock.changed_files(edit) == ["compressai/models/utils.py"]
    comment = checkout(path, "import torch\n", "import torch  # why\n")
    assert not stock.changed_files(comment) and edit.digest != comment.digest
    assert not stock.changed_files(edit.model_copy(update={"compressai": "9.0"}))
