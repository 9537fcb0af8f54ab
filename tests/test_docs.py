import re
import sys
from pathlib import Path

import pytest
from helpers import REPO, rows, run

from compressai_runner import load_config
from compressai_runner.config import components
from compressai_runner.config.registry import Registry
from compressai_runner.config.schema import EngineConfig, LoaderConfig, Schema
from compressai_runner.core.hooks import HOOKS

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_pipeline_pages_examples_run():
    Path("page.py").write_text("\n".join(blocks(REPO / "docs/pipelines.md", "python")))
    done = run([sys.executable, "page.py"])
    assert done.returncode == 0, done.stderr
    assert rows("runs/autoencoder", loader="valid")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_configs_resolve_and_its_links_lead_somewhere(page):
    for block in blocks(page, "yaml"):
        whole = re.search("^loaders:", block, re.MULTILINE)
        Path("c.yaml").write_text(block if whole else f"base: quickstart\n{block}")
        assert load_config("c.yaml").data["model"]
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_key_component_and_hook_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*Schema.model_fields, *LoaderConfig.model_fields, *EngineConfig.model_fields, *HOOKS]
    names += [n for r in vars(components).values() if isinstance(r, Registry) for n in r._builtins]
    assert [name for name in names if f"`{name}`" not in manual] == []
