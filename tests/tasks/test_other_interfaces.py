"""Models whose methods take and return other things than CompressAI's do."""

import collections
import re
import shutil
from pathlib import Path

import habits
import pytest
import torch
from coding import photo, save, stock_round_trip
from compressai.models import FactorizedPrior
from habits import FromTwoFiftySix, InTuples, LossAndInfo, Plain
from helpers import REPO, blocks, rows

from compressai_runner import MODELS, ImageTask, InputError, evaluate, export, load_bundle
from compressai_runner.codecs.learned.formats import container
from compressai_runner.models.outputs import as_dict
from compressai_runner.models.weights.tables import make_tables
from compressai_runner.tasks.checks.plan import Plan

pytestmark = pytest.mark.usefixtures("forget")
SHORT = ["steps=2", "callbacks.rd_plot=null", "loaders.valid.limit=1"]
PARTS = ["x_hat", "likelihoods.y", "likelihoods.z"]
ONE, TWO = torch.tensor(1.0), torch.tensor(2.0)


def saved_wrapper(caught):
    """Does as the error says, and returns the model's name."""
    advice, _, source = str(caught.value).partition("\n\n")
    file, name = re.search(r"as (\S+), and name the model (\S+)\. ", advice).groups()
    Path(file).write_text(source)
    return name


@pytest.fixture
def paper():
    Path("paper/nets").mkdir(parents=True)
    shutil.copy(habits.__file__, "paper/nets/theirs.py")
    return "paper/nets/theirs.py"


def test_a_tuple_gets_the_key_that_names_its_parts_and_then_the_loss_of_the_dict():
    model, plain, x = InTuples().eval(), Plain().eval(), torch.rand(2, 3, 70, 90)
    plain.load_state_dict(model.state_dict())
    with pytest.raises(InputError, match="returns a tuple") as caught:
        ImageTask(model).check({"valid": []})
    names = re.search(r"task.outputs=\[(.*?)]", str(caught.value))[1].split(",")
    torch.testing.assert_close(ImageTask(model, outputs=names).loss(x), ImageTask(plain).loss(x))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (PARTS[:2], "returns 3 parts"),
        (["x_hat", "likelihoods", "likelihoods"], "several parts are called likelihoods"),
        (["x_hat", "likelihoods", "likelihoods.z"], "several parts are called likelihoods"),
        ("x_hat", "list"),
    ],
)
def test_names_that_would_lose_a_part_are_refused(names, message):
    with pytest.raises(InputError, match=f"^task.outputs: .*{message}"):
        ImageTask(InTuples(), outputs=names).check({"valid": []})


@pytest.mark.parametrize(
    ("output", "names", "expected"),
    [
        ((ONE, None), None, {"loss": 1}),
        ((ONE, {"mse": 2, "loss": "1.0"}), None, {"loss": 1, "mse": 2}),
        (collections.namedtuple("Out", "x_hat bpp")(1, 2), None, {"x_hat": 1, "bpp": 2}),
        ((5, ONE, TWO), ["x_hat", "bpp.y", "bpp.z"], {"x_hat": 5, "bpp": 3}),
        ({"bpp": 1, "all": 2, "mse": 3}, {"all": "bpp"}, {"bpp": 2, "mse": 3}),
    ],
)
def test_each_form_of_output_is_read(output, names, expected):
    assert as_dict(output, names) == expected


@pytest.mark.slow
def test_a_tuple_model_gets_its_linear_start(train):
    MODELS.register("tupled")(type("Tupled", (FactorizedPrior,), {"forward": InTuples.forward}))
    model = "model={type: tupled, N: 8, M: 12}"
    train(*SHORT, model, f"task.outputs=[{','.join(PARTS)}]", "init.transforms=klt")
    assert "Starting as a" in Path("runs/tiny/train.log").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
@pytest.mark.parametrize(("name", "task"), [("ToFile", {}), ("InTuples", {"outputs": PARTS})])
def test_the_printed_wrapper_codes_as_the_plain_model_and_counts_every_byte(paper, name, task):
    make_tables(plain := Plain().eval(), "")
    torch.save(plain.state_dict(), "w.pth")
    image, (size, expected) = save(pixels := photo(), "a.png"), stock_round_trip(plain, photo())
    with pytest.raises(InputError, match="Save the wrapper") as caught:
        evaluate("w.pth", image, model=f"{paper}:{name}", task=task)
    model = saved_wrapper(caught)
    found = evaluate("w.pth", image, model=model, task=task)
    assert found["results"]["bpp-payload"] == [pytest.approx(8 * size / (70 * 90))]
    codec = load_bundle(export("w.pth", "b", model=model, task=task), model=model)
    assert (codec.decode(codec.encode(pixels).data).int() - expected).abs().max() <= 1


def test_export_refuses_a_model_that_needs_a_wrapper():
    torch.save(Plain().state_dict(), "w.pth")
    with pytest.raises(InputError, match=r"writes to a file.*Save the wrapper"):
        export("w.pth", "b", model="habits.ToFile")
    assert not Path("b").exists()


@pytest.mark.slow
def test_a_factorys_model_gets_the_manuals_wrapper_and_scores_with_its_keys(train, photos):
    shutil.copy(habits.__file__, "vae.py")
    page = REPO / "docs/start/papers.md"
    [keys] = re.findall(r"^task: (.*return_rec.*)", page.read_text(), re.MULTILINE)
    given = [*SHORT, f"task={keys}", f"loaders.infer.path={photos}/test/1.png"]
    with pytest.raises(InputError, match="must take the strings and the shape") as caught:
        train(*given, "model={type: vae.small_vae, width: 5}")
    model = saved_wrapper(caught)
    assert Path("wrapped.py").read_text() + "\n" in blocks(page, "python")
    runner = train(*given, f"model={{type: '{model}', width: 5}}")
    valid, infer = (runner.epoch_metrics[name] for name in ("valid", "infer"))
    assert infer["bpp"] == pytest.approx(infer["bpp_estimate"], rel=0.1)
    assert {"bpp_estimate", "psnr"} <= valid.keys() and "bpp" not in valid
    assert "warning: Wrapped" not in Path("runs/tiny/train.log").read_text()


@pytest.mark.slow
def test_each_level_passes_its_qp_and_lambda_to_a_model_that_returns_loss_and_info(train, paper):
    task = "task={type: variable_rate, own_loss: true, rate_tensor: true, lmbdas: [900, 90, 9]}"
    logged = "task.forward.get_loss_info=true"
    train(*SHORT, "steps=6", f"model.type={paper}:LossAndInfo", task, logged)
    for row in (steps := rows("runs/tiny", per="step")):
        lmbda = 900 / 10 ** row["level"]
        assert row["loss"] == pytest.approx(row["rate"] + lmbda * row["error"], 1e-4)
    assert len({row["level"] for row in steps}) > 1

    make_tables(model := LossAndInfo().eval(), "")
    torch.save(model.state_dict(), "w.pth")
    image, task = save(photo(64, 128), "a.png"), task.removeprefix("task=")
    with pytest.raises(InputError, match="Save the wrapper") as caught:
        evaluate("w.pth", image, model=f"{paper}:LossAndInfo", task=task)
    found = evaluate("w.pth", image, model=saved_wrapper(caught), task=task)
    coded = [model.compress(photo(64, 128)[None] / 255, qp)["bit_stream"] for qp in range(3)]
    expected = sorted(8 * container.payload_bytes(each) / (64 * 128) for each in coded)
    assert found["results"]["bpp-payload"] == pytest.approx(expected)


def test_a_wrong_pad_multiple_is_found_without_a_held_out_loader():
    plan = Plan({"train": []}, trains_on_loss=False)
    with pytest.raises(InputError, match=r"task.pad_multiple: .* Set it to 128"):
        ImageTask(FromTwoFiftySix()).check_model(plan)
    assert ImageTask(FromTwoFiftySix(), pad_multiple=128).check_model(plan) == []
