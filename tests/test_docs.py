import argparse
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from coding import photo, save
from helpers import REPO, blocks, record, rows, run, write_files_of

from compressai_runner import MODELS, load_bundle, load_config
from compressai_runner.cli import main
from compressai_runner.training.hooks import HOOKS

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted((REPO / "docs").rglob("*.md"))]


def headings(page):
    """As GitHub names them in links."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    """The file and the heading, if any, of each relative link."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, heading) for file, heading in found]


def leads_somewhere(file, heading):
    return file.exists() and (not heading or heading in headings(file))


def name_of(page):
    return str(page.relative_to(REPO))


@pytest.mark.slow
def test_the_pipeline_pages_examples_run_with_spawned_workers_as_on_macos(warm):
    spawn = "import multiprocessing; multiprocessing.set_start_method('spawn', force=True)"
    examples = blocks(REPO / "docs/extend/pipelines.md", "python")
    Path("page.py").write_text("\n".join([spawn, *examples]))
    done = run([sys.executable, Path("page.py").absolute()])
    assert done.returncode == 0, done.stderr
    assert rows("runs/autoencoder", loader="valid") and "died" not in done.stderr


@pytest.mark.slow
def test_the_tutorials_commands_lead_from_its_model_to_its_table(capsys):
    write_files_of("start/tutorial.md")
    page = (REPO / "docs/start/tutorial.md").read_text()
    # Runs this short make a rising curve only if their lambdas lie far apart, so two are enough.
    small = ["steps=100", "loaders.valid.limit=1", "loaders.infer.limit=1"]
    shorter = {
        "name=low": [*small, "task.lmbda=1e-5"],
        "name=mid": ["--print-config"],
        "name=high": small,
    }
    for command in re.findall(r"^\$ compressai-runner (.*)", page, re.MULTILINE):
        words = shlex.split(command)
        added = [extra for word in words for extra in shorter.get(word, [])]
        assert main([*words, *added]) == 0, command
    assert re.search(r"^BD-rate +[-+]\d", capsys.readouterr().out, re.MULTILINE)
    (table,) = re.findall(r"`(report/tables/.*\.md)`", page)
    assert re.search(r"MyCodec \| JPEG \(measured\) \| [-+]\d", Path(table).read_text())


@pytest.mark.slow
def test_the_commands_for_a_papers_repository_lead_from_its_checkpoint_to_an_ablation(warm, forget):
    shutil.copytree(REPO / "tests/papers/repository", "paper")
    for name, size in {"photos/a.png": (270, 280), "kodak/a.png": (100, 300)}.items():
        Path(name).parent.mkdir()
        save(photo(*size), name)
    net, ema = (MODELS.build("paper/src/models/net.py:Net", "").state_dict() for _ in range(2))
    ema["g_a.2.weight"] *= 30
    saved = {"net": net, "ema": {f"module.{key}": value.half() for key, value in ema.items()}}
    torch.save(saved | {"args": argparse.Namespace(out=Path("out"))}, "paper/checkpoint.pth")
    write_files_of("start/papers.md")
    page = (REPO / "docs/start/papers.md").read_text()
    # SOAP's first step changes nothing, so the ablation must score as the paper does.
    shorter = ["steps=1", "loaders.train.batch_size=1", "loggers.aim=null", "optimizers.aux=null"]
    for command in re.findall(r"^\$ compressai-runner (.*)", page, re.MULTILINE):
        forget()
        assert main(shlex.split(command) + shorter * command.startswith("train")) == 0, command
    paper, refined = (json.loads(Path(f"{n}.json").read_text()) for n in ("paper", "refined"))
    for key in ("bpp", "psnr-rgb"):
        assert refined["results"][key] == pytest.approx(paper["results"][key], rel=2e-3)
    assert refined["points"][0]["padding"] == paper["points"][0]["padding"]
    facts, log = record("runs/refined"), Path("runs/refined/train.log").read_text()
    assert "compressai.ops.ste_round" in facts["code"]["old_names"] and "ste_round" in log
    assert facts["init"]["new"] == ["g_s.3"] and "warning: Refined" not in log
    assert Path("report/index.html").read_text().count("data:image/png") >= 3  # with both crops
    assert len(torch.load("refined.bundle")["code"]["files"]) == 7
    forget()
    assert len({load_bundle("refined.bundle", run_code=True).identity() for _ in range(2)}) == 1


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_configs_resolve(page):
    for block in blocks(page, "yaml"):
        whole = re.search("^(loaders|base):", block, re.MULTILINE)
        Path("c.yaml").write_text(block if whole else f"base: quickstart\n{block}")
        assert load_config("c.yaml").data["model"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_the_index_lists_every_page():
    index = REPO / "docs/README.md"
    listed = {index, *(file for file, _ in links(index))}
    assert [name_of(page) for page in (REPO / "docs").rglob("*.md") if page not in listed] == []


def test_the_pages_that_the_source_cites_exist():
    files = [
        file
        for folder in ("compressai_runner", "conf", "examples", "tests", "tools")
        for file in (REPO / folder).rglob("*")
        if file.suffix in (".py", ".yaml") and "released" not in file.relative_to(REPO).parts
    ]
    broken = [
        f"{name_of(file)}: {path}"
        for file in files
        for path, heading in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text())
        if not leads_somewhere(REPO / path, heading)
    ]
    assert broken == []


def test_the_reference_is_what_the_source_says():
    for file, made in runpy.run_path(str(REPO / "tools/reference.py"))["pages"]().items():
        assert made == file.read_text(), "run: python tools/reference.py"


def test_every_hook_is_in_the_manual():
    manual = (REPO / "docs/extend/pipelines.md").read_text()
    assert [name for name in HOOKS if f"`{name}`" not in manual] == []
