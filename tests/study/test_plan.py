import re
from pathlib import Path

import pytest
from helpers import REPO
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.cli import main
from compressai_runner.config import grid
from compressai_runner.config.merging import preset_names
from compressai_runner.study.local import gpus_of
from compressai_runner.study.plan import load_study
from compressai_runner.support.errors import InputError

RATES = "sweep: {task.lmbda: [0.01, 0.02]}\n"


def members(text, *overrides, **options):
    Path("s.yaml").write_text(f"base: quickstart\nname: s\n{text}")
    return {m.label: m for m in load_study("s.yaml", overrides, **options).members}


def settings(text, *overrides, of):
    return [member.config.data[of] for member in members(text, *overrides).values()]


def test_the_ladders_are_compressais():
    mse = settings("sweep: {task.lmbda: MSE}", of="task")
    assert [t["lmbda"] for t in mse] == [0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18]
    ssim = settings("sweep: {task.lmbda: ms-ssim}", "task.distortion=ms-ssim", of="task")
    assert [t["lmbda"] for t in ssim] == [2.4, 4.58, 8.73, 16.64, 31.73, 60.5, 115.37, 220]


def test_folders_stay_the_same_when_the_grid_is_extended_reordered_or_respelled():
    first = members("sweep: {task.lmbda: [1e-2, 2], model.N: [8]}")
    second = members("sweep:\n  model: {N: [16, 8]}\n  task.lmbda: [2.0, 0.5, 0.010]")
    assert list(first) == ["model.N=8,task.lmbda=0.01", "model.N=8,task.lmbda=2"]
    assert len(second) == 6
    assert all(second[name].config.data == first[name].config.data for name in first)
    assert first["model.N=8,task.lmbda=2"].config.folder == Path("runs/s/model.N=8,task.lmbda=2")


VARIANTS = """\
sweep:
  task.lmbda: [0.01, 0.02]
  seed: [0, 1]
  model: [{type: mbt2018, N: 8}, {type: mbt2018-mean, N: 8}]
  callbacks.ema: [{}, null]
"""


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("null", ("mbt2018", {})),
        ("{model: mbt2018-mean, callbacks.ema: {}}", ("mbt2018-mean", {})),
        ("model.type=mbt2018-mean, callbacks.ema=null", ("mbt2018-mean", None)),
        ("mbt2018 N=8, callbacks.ema=null", ("mbt2018", None)),
        ("mbt2018-mean", "fits several variants"),
        ("{model: {N: 16}}", "is not a variant"),
    ],
)
def test_the_baseline_is_the_one_variant_with_the_named_values(baseline, expected):
    Path("s.yaml").write_text(f"base: quickstart\n{VARIANTS}study:\n  baseline: {baseline}")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"study.baseline: it {expected}"):
            load_study("s.yaml")
    else:
        found = load_study("s.yaml").baseline
        assert (found["model"]["type"], found["callbacks.ema"]) == expected


ALIKE = ["1", "true", "null", "a", "A", "a b", "a/b", "a_b", "..", "", "a,k=b", "x" * 300]
VALUES = st.recursive(
    st.sampled_from([*ALIKE, 1, 1.5, True, None]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(VALUES, max_size=4))
def test_different_values_never_share_a_folder_in_any_file_system(values):
    names = {}
    for value in [*ALIKE, 1, True, None, *values]:
        name = grid.label({"k": value, "other": value})
        assert re.fullmatch(r"[\w.,=+-]{1,160}", name, re.ASCII)
        assert names.setdefault(name.lower(), value) == value


def test_overrides_change_the_grid():
    assert list(members(RATES, "sweep.task.lmbda=[1e-3]")) == ["task.lmbda=0.001"]
    assert len(members(RATES, "sweep.task.lmbda=mse", "sweep={seed: [0, 1]}")) == 16
    kinds = members(RATES, "sweep.task.lmbda=null", "sweep.model.type=[mbt2018, mbt2018-mean]")
    assert list(kinds) == ["model.type=mbt2018", "model.type=mbt2018-mean"]


def test_values_may_be_mappings_bases_null_or_text_that_looks_like_a_number():
    text = "sweep: {model.M: [12], model: [{type: a}, {type: b, N: 4}]}"
    assert settings(text, "model.K=1", of="model") == [
        {"type": "a", "M": 12, "K": 1},
        {"type": "b", "N": 4, "M": 12, "K": 1},
    ]
    recipes = settings("sweep: {base: [recipes/adam, recipes/soap]}", of="optimizers")
    assert [each["net"]["type"] for each in recipes] == ["adam", "soap"]
    ablation = settings("sweep: {callbacks.ema: [null, {}]}", of="callbacks")
    assert ["ema" in each for each in ablation] == [False, True]
    loaders = settings("sweep: {loaders.train.path: [2020, 0.10]}", of="loaders")
    assert [each["train"]["path"] for each in loaders] == ["2020", "0.10"]


def test_a_warm_start_gives_each_variant_its_own_parent():
    found = members(
        "sweep: {task.lmbda: [0.01, 0.02], seed: [1, 2]}\ninit_from: old.pt\n"
        "study: {warm_start: {parent: 2e-2, steps: 7, overrides: [schedulers.net=null]}}"
    )
    child, parent = found["seed=2,task.lmbda=0.01"], found["seed=2,task.lmbda=0.02"]
    assert child.parent is parent and parent.parent is None
    keys = ("steps", "init_from")
    assert [child.config.data[key] for key in keys] == [7, "runs/s/seed=2,task.lmbda=0.02"]
    assert [parent.config.data[key] for key in keys] == [2500, "old.pt"]
    assert [bool(m.config.data["schedulers"]["net"]) for m in (child, parent)] == [False, True]


def test_a_dry_run_keeps_all_members_in_one_folder_of_its_own():
    text = f"{RATES}study: {{warm_start: {{parent: 0.02, steps: 7}}}}"
    child, parent = members(text, dry_run=True).values()
    assert child.config.folder.parent == parent.config.folder.parent
    assert child.config.folder.parents[1] == Path("runs/dry-runs")
    assert child.config.data["init_from"] == str(parent.config.folder)
    assert child.config.data["steps"] == parent.config.data["steps"] == 3


SLURM = f"{RATES}study: {{launcher: slurm}}"
WARM = f"{RATES}study: {{warm_start: {{parent: 0.01, steps: 5}}}}"


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("", "seed=0", "A single run is for `train`"),
        ("sweep: {task.lambda: [1]}", "seed=0", "s.yaml:3: task.lambda: image has no"),
        ("sweep: {task.lmbda: msee}", "seed=0", "Did you mean 'mse'?"),
        ("sweep: {task.lmbda: ms-ssim}", "seed=0", "but task.distortion is mse"),
        ("sweep: {task.distortion: mse}", "seed=0", "expected a list"),
        ("sweep: {seed: []}", "steps=1", "expected a list"),
        ("sweep: {task.lmbda: [1, 1.0]}", "seed=0", "listed twice"),
        ("sweep: {task.lmbda: [1], task: {lmbda: [2]}}", "seed=0", "set twice"),
        ("sweep: {name: [a, b]}", "seed=0", "same for the whole study"),
        ("sweep: {loggers.comet.api_key: [abcdefgh]}", "seed=0", "a secret"),
        ("sweep: {model: [{N: 4}, {N: 8}]}", "model.N=2", "are the same run"),
        ("sweep: {a.lmbda: mse, b.lmbda: mse}", "sweep={c.lmbda: mse, d.lmbda: mse}", "4,096"),
        (RATES, "task.lmbda=0.5", "task.lmbda is swept"),
        (RATES, "sweep.task.lambda=null", "Did you mean 'task.lmbda'?"),
        (RATES, "study.job=2", "Did you mean 'jobs'?"),
        (RATES, "study.rate=model.N", "not a key of `sweep`"),
        (WARM, "study.warm_start.parent=0.5", "not among the values"),
        (WARM, "study.warm_start.overrides=[model.N=4]", "needs the model of"),
        (WARM, "study.warm_start.overrides=[task.lmbda=4]", "sets task.lmbda itself"),
        (SLURM, "study.slurm.time=12:00:00", "a number of minutes"),
        (SLURM, "study.slurm.time=1", "told to stop 120 s before"),
        (SLURM, "study.slurm.setup=export API_TOKEN=abcdefgh", "holds a secret"),
    ],
)
def test_a_wrong_study_is_named(text, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        members(text, override)


def test_train_refuses_a_study_and_says_what_to_do(capsys):
    assert main(["train", "--config", "studies/small"]) == 2
    assert "compressai-runner sweep" in capsys.readouterr().err and not Path("runs").exists()
    assert main(["train", "--config", "studies/small", "sweep=null", "--print-config"]) == 0


def test_the_presets_and_the_manuals_examples_resolve():
    for preset in (name for name in preset_names() if name.startswith("studies/")):
        assert len(load_study(preset).members) >= 4
    pages = "".join((REPO / "docs/train" / n).read_text() for n in ("studies.md", "clusters.md"))
    blocks = re.findall(r"```yml\n(.*?)```", pages, re.DOTALL)
    assert len(blocks) >= 4
    for block in blocks:
        Path("page.yaml").write_text(block)
        assert load_study("page.yaml").members


def test_members_get_gpus_of_their_own_while_there_are_enough():
    gpus = ["4", "5", "6", "7"]
    assert [gpus_of(slot, 2, gpus) for slot in range(3)] == [["4", "5"], ["6", "7"], ["4", "5"]]
