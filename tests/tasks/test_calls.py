"""Models that take further arguments, or return their own loss."""

import re
from pathlib import Path

import pytest
import torch
from coding import photo, save
from habits import Broken, Switched, Vae, WithLambda, WithQp
from helpers import checkpoint, rows

from compressai_runner import ImageTask, InputError, evaluate, export, load_bundle
from compressai_runner.cli import main
from compressai_runner.codecs.learned.formats import container
from compressai_runner.tasks.variable_rate import VariableRateTask

SHORT = ["steps=2", "callbacks.rd_plot=null", "loaders.valid.limit=1"]


def log():
    return Path("runs/tiny/train.log").read_text()


@pytest.mark.slow
def test_forward_gets_each_stages_arguments_and_its_defaults_get_a_line(train):
    runner = train(*SHORT, "model.type=habits.Switched", "task.forward={scale: 2}")
    assert runner.model.calls == {(True, False, 2), (False, False, 2)}
    assert "Switched trains with the default noisequant=False. If" in log()
    keys = ["task.forward={noisequant: yes, scale: 2}", "task.eval_forward.noisequant=no"]
    stages = "stages={a: {steps: 1}, b: {steps: 1, task: {forward: {scale: 3}}}}"
    runner = train("name=staged", "model.type=habits.Switched", *keys, stages)
    assert runner.model.calls == {(True, True, 3), (False, False, 3)}
    assert "trains with the default" not in Path("runs/staged/train.log").read_text()


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (Switched, {"forward": {"noisequnt": 1}}, r"task.forward.noisequnt: .* mean 'noisequant'"),
        (Switched, {"decompress": {"shape": 1}}, r"task.decompress.shape: .* no such argument"),
        (WithQp, {}, r"needs `qp`. Add task.forward.qp, or, .* task.type=variable_rate"),
        (Switched, {"own_loss": True, "loss": "rate_distortion"}, "one or the other"),
    ],
)
def test_arguments_that_do_not_fit_are_named(model, keys, message):
    with pytest.raises(InputError, match=message):
        ImageTask(model(), **keys).check({"valid": []})


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_the_coders_arguments_go_into_results_and_bundles_and_tell_files_apart():
    torch.save(Switched().state_dict(), "w.pth")
    name, task = {"model": "habits.Switched"}, "{compress: {flip: true}, decompress: {flip: true}}"
    plain = load_bundle(export("w.pth", "plain", **name), **name)
    flipped = load_bundle(export("w.pth", "flipped", task=task, **name), **name)
    pixels = photo(64, 64)
    data = flipped.encode(pixels).data
    expected = plain.decode(plain.encode(pixels.flip(-1)).data).flip(-1)
    assert torch.equal(flipped.decode(data), expected)
    with pytest.raises(InputError, match="another model"):
        plain.decode(data)
    [point] = evaluate("w.pth", save(pixels, "a.png"), task=task, **name)["points"]
    assert point["compress"] == point["options"]["task"]["compress"] == {"flip": True}


@pytest.mark.slow
@pytest.mark.usefixtures("untried_exports")
def test_a_model_with_a_qp_trains_and_codes_at_each_of_its_values(train, photos):
    task = "task={type: variable_rate, lmbdas: [0.1, 0.01, 0.001]}"
    infer = f"loaders.infer.path={photos}/test/1.png"
    runner = train(
        *SHORT, "steps=12", "steps_per_epoch=12", "model.type=habits.WithQp", task, infer
    )
    for row in (steps := rows("runs/tiny", per="step")):
        lmbda = 0.1 ** (1 + row["level"])
        assert row["loss"] == pytest.approx(row["bpp_noisy"] + lmbda * 255**2 * row["mse"], 1e-4)
    assert {row["level"] for row in steps} == {0, 1, 2}
    assert "warning: WithQp" not in log() and "the default" not in log()
    assert [point["level"] for point in runner.results["infer"]["points"]] == [2, 1, 0]

    codec, pixels = load_bundle(export("runs/tiny", "b"), model="habits.WithQp"), photo(64, 64)
    files = [codec.at(qp).encode(pixels).data for qp in range(3)]
    for qp, data in enumerate(files):
        stream = container.unpack(data)
        assert stream.strings == codec.model.compress(pixels[None] / 255, qp)["strings"]
        assert not stream.extras and codec.decode(data).shape == pixels.shape
    assert codec.encode_within(pixels, len(files[0]) - 1).data == files[1]
    with pytest.raises(InputError, match="in whole steps"):
        codec.at(0.5)

    torch.save(checkpoint("runs/tiny")["models"]["model"], "w.pth")
    bare = {"model": "habits.WithQp", "data": photos / "test/1.png"}
    with pytest.raises(InputError, match=r"needs `qp`.*rate_values"):
        evaluate("w.pth", **bare)
    with pytest.raises(InputError, match="list the values of `lmbda`"):
        evaluate("w.pth", task="variable_rate", **bare | {"model": "habits.WithLambda"})
    task = "{type: variable_rate, rate_values: [2, 0], pad_mode: edge}"
    found = evaluate("w.pth", task=task, **bare)
    assert found["results"]["bpp"] == runner.results["infer"]["results"]["bpp"][::2]


@pytest.mark.parametrize(
    ("model", "keys", "values", "lambdas"),
    [
        (WithLambda, {}, [0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18], None),
        (WithLambda, {"lmbdas": [0.01, 0.02]}, [0.01, 0.02], None),
        (WithLambda, {"rate_values": [0.01, 0.02]}, [0.01, 0.02], None),
        (WithQp, {"rate_values": 3, "lmbdas": [0.1, 0.001]}, [0, 1, 2], [0.1, 0.01, 0.001]),
    ],
)
def test_the_levels_values_and_lambdas_follow_from_each_other(model, keys, values, lambdas):
    control = VariableRateTask(model(), **keys).codec().control
    assert control.values == values and control.lambdas == pytest.approx(lambdas or values)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (WithQp, {}, "task.lmbdas: the levels of `qp` are not known"),
        (WithQp, {"rate_values": 3}, "task.lmbdas: give each level's lambda"),
        (WithQp, {"rate_values": 4, "lmbdas": [1, 2, 3]}, "there are 3 for 4 levels"),
        (WithQp, {"rate_values": 10**9}, "task.rate_values: .* at most 1024"),
        (WithQp, {"rate_argument": "q"}, "Did you mean 'qp'"),
        (Switched, {}, "task.rate_argument: .* which of noisequant, scale"),
    ],
)
def test_levels_that_are_not_known_are_asked_for(model, keys, message):
    with pytest.raises(InputError, match=message):
        VariableRateTask(model(), **keys)


@pytest.mark.slow
def test_a_model_that_returns_its_loss_needs_only_a_key(train):
    with pytest.raises(InputError, match=r"task.own_loss: Vae returns a 'loss', and no 'x_hat'"):
        train(*SHORT, "model.type=habits.Vae")
    train(*SHORT, "model.type=habits.Vae", "task.own_loss=true")
    assert {"loss", "bppix"} <= rows("runs/tiny", per="step")[0].keys()
    model, x = Vae().eval(), torch.rand(2, 3, 64, 64)
    assert ImageTask(model, own_loss=True).loss(x)["loss"] == model(x)["loss"]


def test_a_rate_that_the_model_returns_counts_only_the_images_own_pixels():
    class Rated(Switched):
        def forward(self, x):
            output = super().forward(x)
            bits = -output["likelihoods"]["y"].log2().sum()
            return {"x_hat": output["x_hat"], "bpp": bits / x[:, 0].numel()}

    rated, plain, x = Rated().eval(), Switched().eval(), torch.rand(2, 3, 70, 90)
    plain.load_state_dict(rated.state_dict())
    torch.testing.assert_close(ImageTask(rated).loss(x), ImageTask(plain).loss(x))


def test_a_compress_that_fails_under_evaluate_gives_its_line_and_status_2(capsys):
    torch.save(Broken().state_dict(), "w.pth")
    data = ["--data", save(photo(), "a.png"), "--out", "r.json"]
    assert main(["evaluate", "w.pth", "--model", "habits.Broken", *data]) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert re.match(r"error: Broken.compress\(\) fails: RuntimeError at \S+habits.py:\d+: ", line)
