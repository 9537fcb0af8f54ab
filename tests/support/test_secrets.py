import time
from pathlib import Path

import compressai
import pytest
from helpers import REPO
from hypothesis import given
from hypothesis import strategies as st

from compressai_runner.support.files import relative_name
from compressai_runner.support.secrets import redact, redact_tree

KEY = "hunter2" * 2


@pytest.mark.parametrize(
    "text",
    [
        "https://me:§@example.invalid/repo.git",
        "https://me:ab/§@example.invalid/repo.git",
        "https://example.invalid/data?access_token=§",
        "python train.py loggers.comet.api_key=§ steps=1",
        "python train.py --hub-token §",
        '+DB_PASSWORD = "§"',
        "+  api_key: §\n",
        '{"secret": "§"}',
        'os.environ["WANDB_API_KEY"] = "§"',
        "os.environ['WANDB_KEY'] = '§'",
        'os.environ.setdefault("HF_TOKEN", "§")',
        'api_key: str = "§"',
        'def send(token: str | None = "§"):',
        '+SECRET_KEY = (\n+    "§"\n+)',
        'password = "a long one, with §"',
        'if password == "§":',
        'parser.add_argument("--api-key", type=str, default="§")',
        'wandb.login(key="§")',
        'login("§")',
        'Client(key="§")',
        'get(url, auth=("me", "§"))',
        'headers = {"Authorization": "Bearer §"}',
        "curl -H 'Authorization: Basic §' -u me:§",
        "curl -H 'X-Api-Key: §'",
        "+export DB_PASS=§\n",
        "SMTP_PASS='§'",
        "ENV HF_TOKEN §",
        "[pypi]\npassword = §\n",
        "machine example.invalid\n  login me\n  password §",
        r'"source": ["api_key = \"§\"\n"]',
        "-----BEGIN RSA PRIVATE " + "KEY-----\n+§§\n+-----END RSA",
        "ghp_§§",
        'os.system("mysql -u me -p§ photos")',
        "sshpass -p § scp a b",
        "AKIA" + "HUNTER2X" * 2,
        "xox" + "b-12-34-§",
        "hook('https://hooks.slack" + ".com/services/T1/B2/§')",
        "sk_" + "live_§§",
        "eyJ" + "hbGciOiJ9.eyJ§.§",
    ],
)
def test_a_credential_is_hidden(text):
    assert "hunter2" not in redact(text.replace("§", KEY)).lower()


@pytest.mark.parametrize(
    "code",
    [
        "token = tokens[0]",
        'token = x.flatten(); key = "g_a.0.weight"',
        "# pip install git+ssh://git@example.invalid/sk-learn-models-for-compression.git",
        f'SHA256 = "{"0123456789abcdef" * 4}"',
        "no graph for the backward pass: RuntimeError at net.py:3",
        "self.cls_token = nn.Parameter(x)",
        "f(mask_token=mask_token, n=1)",
        "f(\n    mask_token=learned_token\n)",
        "def f(token: Tensor, password: Optional[str] = None):",
        'pad_token: str = "<pad>"; tokenizer = "bert-base"; first_pass = "anchors"',
        'get(key="g_a.0.conv1x1.weight"); STATE_KEY = "state_dict"',
        'names = ["token", "position"]',
        'api_key = os.environ["API_KEY"]',
        "connect(password=args.password )",
        'headers = {"Authorization": f"Bearer {token}"}',
        "export DB_PASS=$DB_PASS",
        "api_key: '${env:MY_KEY}'",
        "https://me:${env:PASSWORD}@example.invalid",
        "https://example.invalid:8080/@me",
        'url = "https://example.invalid/mbt2018-mean-5-d504e8eb.pth.tar"',
        f"# commit: {'0123456789abcdef' * 3}",
    ],
)
def test_ordinary_code_is_left_alone(code):
    assert redact(code) == code


def test_the_source_of_real_models_is_left_alone():
    files = [*Path(compressai.__file__).parent.rglob("*.py")]
    for file in [*files, *(REPO / "tests/papers").rglob("*.py")]:
        assert redact(text := file.read_text()) == text, file


@pytest.mark.parametrize("unit", ["a", "eyJ", 'token="', "://a:", "mysql ", "curl "])
def test_a_huge_line_takes_no_quadratic_time(unit):
    start = time.process_time()
    redact(unit * (200_000 // len(unit)))
    assert time.process_time() - start < 5


def test_a_secret_variable_is_hidden_under_any_key(monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "hunter2hunter2")
    tree = {"note": ["is hunter2hunter2"], "password": "x", "num_tokens": 64, "input_key": "logits"}
    assert redact_tree(tree) == tree | {"note": ["is <hidden>"], "password": "<hidden>"}


@given(st.text("./\\a %\0é"))
def test_a_tag_never_leaves_its_folder(tag):
    path = relative_name(tag)
    assert path.parts and not path.is_absolute() and ".." not in path.parts
