import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.support.files import relative_name
from compressai_runner.support.secrets import redact, redact_tree


@pytest.mark.parametrize(
    "text",
    [
        "https://me:hunter2hunter2@example.invalid/repo.git",
        "python train.py loggers.comet.api_key=hunter2hunter2 steps=1",
        "python train.py --hub-token hunter2hunter2",
        '+DB_PASSWORD = "hunter2hunter2"',
        "+  api_key: hunter2hunter2\n",
        '{"secret": "hunter2hunter2"}',
        "ghp_hunter2hunter2hunter2hunter2",
    ],
)
def test_a_credential_is_hidden(text):
    assert "hunter2" not in redact(text)


@pytest.mark.parametrize(
    "code",
    ["token = tokens[0]", "self.cls_token = nn.Parameter(x)", "f(mask_token=mask_token, n=1)"],
)
def test_code_about_tokens_is_left_alone(code):
    assert redact(code) == code


def test_a_secret_variable_is_hidden_under_any_key(monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "hunter2hunter2")
    tree = {"note": ["is hunter2hunter2"], "password": "x", "num_tokens": 64, "input_key": "logits"}
    assert redact_tree(tree) == tree | {"note": ["is <hidden>"], "password": "<hidden>"}


@given(st.text("./\\a %\0é"))
def test_a_tag_never_leaves_its_folder(tag):
    path = relative_name(tag)
    assert path.parts and not path.is_absolute() and ".." not in path.parts
