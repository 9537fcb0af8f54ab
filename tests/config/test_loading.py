import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner import InputError, load_config
from compressai_runner.config.difference import differences
from compressai_runner.config.loading import to_yaml
from compressai_runner.config.merging import preset_names
from compressai_runner.config.reading import read_override

MINIMAL = "model: {type: mbt2018, N: 8}\nloaders: {train: {path: photos}}\n"


def load(text="", *overrides, **options):
    Path("c.yaml").write_bytes((MINIMAL + text).encode())
    return load_config("c.yaml", overrides, **options).data


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("1E-4", 0.0001),
        ("1e6", 1_000_000),
        ("100_000", 100_000),
        ("010", 10),
        (".5", 0.5),
        ("12:30", "12:30"),
        ("no", "no"),
        ("False", False),
        ("'1e-4'", "1e-4"),
        ("2024-01-02", "2024-01-02"),
        ("[1e-1, 2]", [0.1, 2]),
    ],
)
def test_a_value_means_the_same_in_a_file_and_an_override(text, value):
    in_file = load(f"models: {{m: {{type: x.Y, v: {text}}}}}")["models"]["m"]["v"]
    overridden = load("", f"model.v={text}")["model"]["v"]
    assert in_file == overridden == value
    assert type(in_file) is type(overridden) is type(value)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_is_read_as_python_prints_it(number):
    assert read_override(f"x={number!r}").data == {"x": number}


def test_names_and_paths_stay_text():
    data = load("name: 0.010", "loaders.train.path=[old] photos: #1")
    assert (data["name"], data["loaders"]["train"]["path"]) == ("0.010", "[old] photos: #1")


def test_a_file_saved_on_windows_gives_the_same_config():
    clean = load("task:\n  lmbda: 0.02\n")
    text = (MINIMAL + "task:\n  lmbda: 0.02\n").replace("\n", "\r\n")
    Path("c.yaml").write_bytes(text.encode("utf-8-sig"))
    assert load_config("c.yaml").data == clean


def test_layers_stack_as_bases_then_file_then_overrides():
    Path("low.yaml").write_text(
        "seed: 1\nsteps: 5\nfreeze: [a, b]\ntask: {lmbda: 1, pad_multiple: 8}"
    )
    data = load("base: [low.yaml, distortion/ms-ssim]\nsteps: 6\nfreeze: [c]", "seed=3")
    assert (data["seed"], data["steps"], data["freeze"]) == (3, 6, ["c"])
    assert data["task"] == {
        "type": "image",
        "lmbda": 16.64,
        "distortion": "ms-ssim",
        "pad_multiple": 8,
    }


def test_a_new_type_drops_inherited_arguments_and_the_same_type_keeps_them():
    text = "optimizers: {net: {lr: 0.5, precondition_frequency: 3}}"
    assert load(text, "optimizers.net.type=adam")["optimizers"]["net"]["lr"] == 1e-4
    assert load(text, "optimizers.net.type=SOAP")["optimizers"]["net"]["lr"] == 0.5


def test_null_removes_an_entry_and_a_name_adds_one():
    data = load("", "optimizers.aux=null", "callbacks.early_stop.patience=5", "seed=null")
    assert data["optimizers"]["aux"] is None
    assert data["seed"] is None
    assert data["callbacks"]["early_stop"].items() >= {"type": "early_stop", "patience": 5}.items()


def test_epochs_replace_inherited_steps():
    assert "steps" not in load("steps: 5", "epochs=2")


def test_environment_variables_work_inside_flow_mappings(monkeypatch):
    monkeypatch.setenv("WHERE", "/my data")
    monkeypatch.setenv("RATE", "1e-2")
    data = load("task: {lmbda: ${env:RATE}}", "loaders.valid={path: ${env:WHERE}/v}")
    assert (data["task"]["lmbda"], data["loaders"]["valid"]["path"]) == (0.01, "/my data/v")


def test_anchors_and_merge_keys_work():
    data = load("models:\n  a: &a {type: x.Y, n: 1, m: 2}\n  b: {<<: *a, n: 3}")
    assert data["models"]["b"] == {"type": "x.Y", "n": 3, "m": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 5", "c.yaml:3: stpes: unknown key. Did you mean 'steps'?"),
        (
            "task:\n  lambda: 1",
            "c.yaml:4: task.lambda: image has no such argument. Did you mean 'lmbda'?",
        ),
        ("engine: {devise: cpu}", "c.yaml:3: engine.devise: unknown key. Did you mean 'device'?"),
        ("engine: {device: gpu}", "expected auto, cpu, cuda or cuda:N"),
        ("steps: 1\nsteps: 2", "c.yaml:4: steps: this key is set twice"),
        ("steps: many", "steps: expected a valid integer, got 'many'"),
        ("steps: true", "steps: expected a number"),
        ("steps: 2.5", "steps: expected a valid integer"),
        ("steps: 0", "steps: expected greater than or equal to 1"),
        ("steps: 1\nepochs: 1", "not both"),
        ("seed:\nname: x", "c.yaml:3: seed: no value"),
        ("loggers: {aimm: null}", "Did you mean 'aim'?"),
        ("name: ../out", "name: expected a folder name"),
        ("name: ${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("name: ${task.lmbda}", "the only interpolation"),
        ("task:\n\tlmbda: 1", "c.yaml:4: not valid YAML"),
        ("seed:\xa01\nsteps: 5", "Line 3 holds a no-break space"),
        ("task:\n\xa0\xa0lmbda: 1", "Line 4 holds a no-break space"),
        ("seed: !!python/object/apply:os.getpid []", "not supported"),
        ("base: c.yaml", "including itself"),
        ("base: recipes/adm", "Did you mean 'recipes/adam'?"),
        ("optimizers: {other: {lr: 1}}", "add `type:`"),
        ("x: &x [*x]", "levels"),
        ("x: " + "[" * 100_000, "levels"),
        (f"x: &x {'a' * 500_000}\ny: [{'*x,' * 1000}]", "characters"),
        ("#" * 1_000_000, "is over 1,000,000 bytes"),
        ("base: ~nobody-of-this-name/c.yaml", "neither a file nor a preset"),
        (
            "x0: &x0 [1, 1]\n"
            + "".join(f"x{n + 1}: &x{n + 1} [*x{n}, *x{n}]\n" for n in range(25)),
            "values",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_place_and_cure(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize("bases", ["{0}.yaml", "[{0}.yaml, {0}.yaml]"])
def test_a_long_or_doubling_chain_of_bases_is_refused(bases):
    for number in range(1100):
        Path(f"{number}.yaml").write_text(f"base: {bases.format(number + 1)}")
    with pytest.raises(InputError, match="over 200 files"):
        load("base: 0.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loaders.train.cropp=1", "command line: loaders.train.cropp: unknown key"),
        ("loaders.val.path=x", "Did you mean 'valid'?"),
        ("loaders.infer={path: x, crop: 64}", "infer loaders do not take it"),
        ("loaders.valid.crop=64", "give either `path`"),
        ("steps", "Write key=value"),
        ("steps=", "the value is empty"),
    ],
)
def test_a_wrong_override_is_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load("", override)


@pytest.mark.slow
@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_resolves_and_its_resolved_form_gives_itself(preset):
    data = load("", f"base={preset}", "sweep=null", "loggers.csv=null", "name=1e-4", "seed=null")
    Path("resolved.yaml").write_text(to_yaml(data))
    assert load_config("resolved.yaml").data == data
    assert yaml.safe_load(to_yaml(data))["name"] == "1e-4"


def test_only_changes_of_substance_make_another_run():
    def changes(*overrides):
        load()
        return differences(load_config("c.yaml"), load_config("c.yaml", overrides), None)

    free = ["steps=9", "loaders.train.workers=3", "loaders.infer.path=k", "loggers.aim=null"]
    assert changes(*free, "callbacks.early_stop={}", "task.lmbda=0.013") == []
    assert changes("task.lmbda=0.1", "callbacks.ema.decay=0.9")[:2] == [
        "task.lmbda: 0.013 -> 0.1",
        "callbacks.ema.type: not set -> ema",
    ]


def test_a_dry_run_is_small_and_has_its_own_folder():
    data = load("epochs: 50", "loaders.valid={path: v, batch_size: 8, workers: 4}", dry_run=True)
    assert data["steps"] == 3
    assert data["root"] == "runs/dry-runs"
    assert all(x["batch_size"] == 2 and x["workers"] == 0 for x in data["loaders"].values())
