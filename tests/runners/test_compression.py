import copy
import itertools
import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from coding import photo, save
from compressai.losses import RateDistortionLoss
from compressai.models import ScaleHyperprior
from compressai.optimizers import net_aux_optimizer
from compressai.registry import MODELS
from helpers import REPO, assert_identical, checkpoint, record, rows
from torch import nn

from compressai_runner import CompressionRunner, ImageTask, InputError, load_config, run_config
from compressai_runner.data.loaders import build_loader

IMAGE_MODELS = [name for name in MODELS if "pcc" not in name and name != "ssf2020"]
PLAIN = ("callbacks.pictures=null", "callbacks.rd_plot=null")


def result(run="runs/tiny", loader="infer"):
    return json.loads(Path(run, "eval", f"{loader}.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("distortion", "lmbda", "crop"), [("mse", 0.01, 64), ("ms-ssim", 9, 192)])
def test_losses_match_a_plain_pytorch_loop_step_for_step(photos, distortion, lmbda, crop):
    """The loop is the one that CompressAI documents, with its loss and its optimisers."""
    stream = build_loader("train", {"path": str(photos), "crop": crop, "batch_size": 2})
    batches = list(itertools.islice(stream.batches(seed=0), 4))
    ours = ScaleHyperprior(8, 12)
    with torch.no_grad():
        ours.g_s[-1].bias += 0.4  # MS-SSIM has no gradient for a black image
    theirs = copy.deepcopy(ours)
    adams = {"net": {"type": "Adam", "lr": 1e-3}, "aux": {"type": "Adam", "lr": 1e-2}}
    optimizers, criterion = net_aux_optimizer(theirs, adams), RateDistortionLoss(lmbda, distortion)
    expected = []
    torch.manual_seed(7)
    for x in batches * 3:
        for optimizer in optimizers.values():
            optimizer.zero_grad()
        loss = criterion(theirs(x), x)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizers["net"].step()
        theirs.aux_loss().backward()
        optimizers["aux"].step()
        expected.append(loss.item())

    CompressionRunner().train(
        model=ours,
        task={"type": "image", "lmbda": lmbda, "distortion": distortion},
        optimizer=adams,
        loaders={"train": batches, "valid": batches[:1], "infer": [batches[0][:1]]},
        callbacks={"provenance": None, "pictures": None, "rd_plot": None},
        num_epochs=3,
        seed=7,
        logdir="run",
        cpu=True,
    )
    assert [row["loss"] for row in rows("run", per="step")] == pytest.approx(expected, rel=1e-4)
    assert expected[-4] < 0.995 * expected[0]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bmshj2018-hyperprior", "mbt2018"])
def test_stock_compressai_loads_our_checkpoint_and_gets_our_numbers(train, photos, model, capsys):
    from compressai.utils.eval_model.__main__ import main as eval_model
    from compressai.utils.plot.__main__ import parse_json_file

    shape = f"model={{type: {model}, N: 8, M: 12}}"
    train(shape, "steps=30", "steps_per_epoch=30", "optimizers.net.lr=1e-2", "callbacks.ema={}",
          f"loaders.infer.path={photos}", "task.pad_mode=zeros", *PLAIN)  # fmt: skip
    torch.save(checkpoint("runs/tiny")["models"]["model"], "weights.pt")
    capsys.readouterr()
    eval_model(["checkpoint", str(photos / "test"), "-a", model, "-p", "weights.pt"])
    theirs, ours = json.loads(capsys.readouterr().out)["results"], result()["results"]
    assert ours["bpp-payload"] == pytest.approx(theirs["bpp"], rel=1e-9)
    assert ours["psnr-rgb"] == pytest.approx(theirs["psnr-rgb"], abs=1e-4)
    assert ours["ms-ssim-rgb"] == pytest.approx(theirs["ms-ssim-rgb"], abs=1e-5)
    assert ours["bpp"][0] == pytest.approx(theirs["bpp"][0], abs=20 * 8 / 33_000)
    assert parse_json_file("runs/tiny/eval/infer.json", "psnr")["xs"] == ours["bpp"]


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_every_registered_image_model_trains_and_really_codes(train, name, capsys):
    save(photo(60, 100), "small.png")  # a context model takes seconds for a larger one
    sizes = "N: 12" if name.startswith("cheng") else "N: 8, M: 12"
    groups = ", groups: [2, 2, 8]" if name.startswith("elic") else ""
    runner = train(f"model={{type: {name}, {sizes}{groups}}}",
                   "steps=3", "loaders.valid.limit=1", "callbacks.rd_plot=null",
                   "loaders.infer.path=small.png")  # fmt: skip
    (image,), valid = result()["images"], runner.epoch_metrics["valid"]
    assert image["bytes"] > image["header_bytes"] and image["bpp"] == image["bytes"] / 750
    assert image["psnr-rgb"] > 3 and valid["bpp_estimate"] > 0
    with torch.no_grad():  # what was decoded is what the model computes
        forward = runner.task.codec().estimate(runner.coded[0][0].pixels).reconstruction
    # Raster-scan models round about the means when they code, and about zero in `forward`.
    tolerance = 10 if hasattr(runner.model, "context_prediction") else 0.1
    assert (forward.float() - runner.coded[0][1]).abs().mean() < tolerance
    assert "left out" not in capsys.readouterr().err
    assert list(Path("runs/tiny/images").rglob("latent_y.png"))


@pytest.mark.slow
def test_a_runs_result_has_the_complexity_on_its_largest_image(train):
    Path("mixed").mkdir()
    for name, height in [("a", 40), ("b", 100), ("c", 60)]:
        save(photo(height, 50), f"mixed/{name}.png")
    full_size = "model={N: 128, M: 192}", "optimizers.net={type: adam}"
    train(*full_size, "steps=1", "loaders.valid=null", "loaders.infer.path=mixed", *PLAIN)
    (point,) = result()["points"]
    found = point["complexity"]
    assert (found["parameters"], round(found["kmacs_forward"], 1)) == (5_075_843, 87.1)  # published
    assert point["complexity_size"] == "50x100"


@pytest.mark.slow
def test_without_an_auxiliary_optimiser_real_and_estimated_rates_agree(train, photos):
    factorized = "model={type: bmshj2018-factorized, N: 8, M: 12}"
    recipe = ["optimizers.aux=null", "optimizers.net.lr=2e-2", "steps=120", "steps_per_epoch=60"]
    runner = train(factorized, *recipe, f"loaders.infer={{path: {photos}, every: 1}}", *PLAIN)
    rates = result()["results"]
    assert rates["bpp-payload"] == pytest.approx(rates["bpp-estimate"], rel=0.03)
    first, second = rows("runs/tiny", loader="infer")
    assert second["bpp"] != pytest.approx(first["bpp"], rel=0.05)  # so stale tables would show
    bottleneck = runner.model_module.entropy_bottleneck
    assert bottleneck.loss() < 0.1
    assert (
        checkpoint("runs/tiny")["training_weights"]["model"]["entropy_bottleneck.quantiles"].max()
        == 10
    )


@pytest.mark.slow
def test_evaluating_does_not_change_the_course_of_training(train, photos):
    elic = (
        "model={type: elic2022-official, N: 8, M: 12, groups: [4, 8]}"  # it trains on its medians
    )
    train(elic, "name=quiet", "steps=4", "steps_per_epoch=9", "loaders.valid=null")
    train(elic, "name=busy", "steps=4", "steps_per_epoch=2", "loaders.valid.limit=1", *PLAIN,
          f"loaders.infer={{path: {photos}, every: 1, limit: 1}}")  # fmt: skip
    quiet, busy = ({k: v for k, v in checkpoint(f"runs/{n}")["models"]["model"].items()
                    if "scale_table" not in k} for n in ("quiet", "busy"))  # fmt: skip
    assert_identical(quiet, busy)


@pytest.mark.slow
def test_best_holds_the_best_epochs_weights_and_not_the_last(train):
    spoil = "schedulers.net={type: StepLR, step_size: 2, gamma: 300}"
    train("optimizers.net={type: sgd, lr: 0.01}", spoil, "steps=9")
    losses = {row["step"]: row["loss"] for row in rows("runs/tiny", loader="valid")}
    assert checkpoint("runs/tiny", "best")["step"] == min(losses, key=losses.get) == 6
    again = train("name=again", "phase=train_valid", "loaders.train=null",
                  "init_from=runs/tiny/checkpoints/best.pt")  # fmt: skip
    assert again.epoch_metrics["valid"]["loss"] == pytest.approx(losses[6], rel=1e-5)
    assert record("runs/tiny")["best"] == {"metric": "valid.loss", "value": losses[6], "step": 6}


def test_the_adam_recipe_lowers_its_rate_on_a_plateau(train):
    stalled = "schedulers.net={patience: 0, threshold: 0.9}"
    runner = train("base=recipes/adam", stalled, "steps=9")
    assert isinstance(runner.optimizers["net"], torch.optim.Adam)
    assert [r["lr"] for r in rows("runs/tiny", per="step")][::3] == pytest.approx(
        [1e-4, 1e-4, 1e-5]
    )


def test_epochs_are_passes_over_the_data(train):
    train("epochs=2")
    assert [row["step"] for row in rows("runs/tiny", loader="valid")] == [3, 6]  # 10 images by 4


def test_the_infer_phase_scores_a_finished_run_and_leaves_it_alone(train, photos):
    train()
    before = (
        Path("runs/tiny/checkpoints/last.pt").read_bytes(),
        Path("runs/tiny/config.yaml").read_text(),
    )
    train("phase=infer", f"loaders.infer_more.path={photos}", *PLAIN)
    assert result(loader="infer_more")["points"][0]["step"] == 6
    assert before == (
        Path("runs/tiny/checkpoints/last.pt").read_bytes(),
        Path("runs/tiny/config.yaml").read_text(),
    )
    assert record("runs/tiny")["status"] == "finished"


USERS_FILE = """
    import torch
    from compressai.entropy_models import GaussianConditional
    from compressai.models import ScaleHyperprior
    from torch import nn

    class Unfinished(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.down, self.up = nn.Conv2d(3, width, 4, 4), nn.ConvTranspose2d(width, 3, 4, 4)
            self.prior = GaussianConditional(None)

        def forward(self, x):
            y = self.down(x)
            y_hat, p = self.prior(y, torch.ones_like(y))
            return {"x_hat": self.up(y_hat), "likelihoods": {"y": p}, "extra": y}

    class Coarse(ScaleHyperprior):
        def forward(self, x):
            assert x.shape[-1] % 256 == 0
            return super().forward(x)

    class Wasteful(ScaleHyperprior):
        def compress(self, x):
            out = super().compress(x)
            return {"strings": [*out["strings"], [bytes(999)]], "shape": out["shape"], "gain": 1.0}

        def decompress(self, strings, shape, gain):
            return super().decompress(strings[:2], shape)

    class L1(nn.Module):
        def __init__(self, lmbda):
            super().__init__()
            self.lmbda = lmbda

        def forward(self, output, target):
            mae = (output["x_hat"] - target).abs().mean()
            return {"loss": self.lmbda * mae, "mae": mae}
"""


@pytest.fixture
def users_file():
    Path("users_models.py").write_text(textwrap.dedent(USERS_FILE))


def test_a_users_model_without_compress_is_reported_as_an_estimate(train, photos, users_file):
    loss = ["task.loss=users_models.L1", "task.lmbda=3"]
    runner = train("model={type: users_models.Unfinished}", f"loaders.infer.path={photos}", *loss)
    valid, infer = runner.epoch_metrics["valid"], runner.epoch_metrics["infer"]
    assert valid["loss"] == pytest.approx(3 * valid["mae"])
    assert "bpp" not in infer and infer["bpp_estimate"] == pytest.approx(valid["bpp_estimate"])
    assert result()["protocol"]["rate"] == "estimate" and result()["images"][0]["bytes"] is None


@pytest.mark.slow
def test_a_gap_between_real_and_estimated_rate_warns(train, photos, users_file, capsys):
    train(
        "model={type: users_models.Wasteful, N: 8, M: 12}", f"loaders.infer.path={photos}", *PLAIN
    )
    assert "but the model predicts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["loaders.train.crop=100"],
            "crop: ScaleHyperprior cannot take 100x100. Use a multiple of 64, such as 128.",
        ),
        (["loaders.train.crop=256"], "smaller than the crop of 256"),
        (["task.distortion=MS_SSIM"], "MS-SSIM needs sides over 160"),
        (["task.lmbda=high"], "task.lmbda: expected a valid number"),
        (
            ["model={type: users_models.Coarse, N: 8, M: 8}"],
            "task.pad_multiple: Coarse needs sides that are multiples of 256",
        ),
        (
            ["model={type: torch.nn.Conv2d, in_channels: 3, out_channels: 3, kernel_size: 1}"],
            "must return a dict",
        ),
        (["engine.device=cuda:99"], "engine.device: cuda:99 is not there"),
        (
            ["callbacks.best.monitor=valid.psrn"],
            "valid has loss, mse, bpp_estimate, psnr. Did you mean 'valid.psnr'?",
        ),
        (["callbacks.early_stop.monitor=val.loss"], "Did you mean 'valid'?"),
        (["callbacks.erly_stop={}"], "Did you mean 'early_stop'?"),
        (["loggers.wandbb={}"], "unknown logger"),
        (["phase=infer"], "has no checkpoint to score"),
        (["optimizers.net.type=LBFGS"], "needs a closure"),
        (["freeze=g_x"], "no parameter matches 'g_x'"),
        (["init_from=absent.pt"], "there is no checkpoint absent.pt"),
        (["schedulers.other={type: plateau}"], "no optimiser 'other'"),
    ],
    ids=lambda value: value[0][:30] if isinstance(value, list) else "",
)
def test_bad_input_is_refused_before_the_run_leaves_a_trace(train, users_file, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        train(*overrides)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_parts_can_be_frozen_or_given_their_own_optimiser(train):
    train("name=start", "steps=1")
    runner = train(
        "init_from=runs/start", "freeze=[g_a, '*.gamma']", "optimizers.hyper={type: sgd, only: h_s}"
    )
    before, after = (checkpoint(f"runs/{name}")["models"]["model"] for name in ("start", "tiny"))
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert {key.split(".")[0] for key in moved} >= {"g_s", "h_a", "entropy_bottleneck"}
    assert not any(key.startswith("g_a") or key.endswith("gamma") for key in moved)
    hyper = runner.optimizers["hyper"].param_groups[0]["params"]
    assert set(hyper) == set(runner.model.h_s.parameters())
    assert not set(hyper) & set(runner.optimizers["net"].param_groups[0]["params"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_float32_and_is_scored_in_float32(train, precision):
    def losses(name):
        return [row["loss"] for row in rows(f"runs/{name}", per="step")]

    train("name=full", "steps=2")
    train("name=half", "steps=2", f"engine.precision={precision}")
    assert losses("half")[0] != losses("full")[0]
    assert losses("half")[0] == pytest.approx(losses("full")[0], rel=0.02)
    again = train("name=again", "loaders.train=null", "init_from=runs/half")
    assert again.epoch_metrics["valid"]["loss"] == rows("runs/half", loader="valid")[0]["loss"]


@pytest.mark.slow
def test_the_adversarial_example_trains_both_models_in_the_built_in_step(train, photos):
    shutil.copytree(REPO / "examples", "examples")
    train("name=quickstart", "steps=1")
    small = [
        "model={N: 8, M: 12}",
        "loaders.train.crop=64",
        "loaders.infer=null",
        "loggers.aim=null",
        f"loaders.valid.path={photos}",
        "engine.device=cpu",
        "steps=40",
    ]
    runner = run_config(load_config("examples/adversarial.yaml", small))
    steps = rows("runs/two-scales", per="step")
    assert steps[-1]["discriminator_loss"] < steps[0]["discriminator_loss"] - 0.02
    assert steps[-1]["adversarial_loss"] != steps[0]["adversarial_loss"]
    assert record("runs/two-scales")["engine"]["fast_layers"]
    saved = checkpoint("runs/two-scales")
    assert set(saved["models"]) == {"model", "discriminator"}
    assert set(saved["optimizers"]) == set(runner.optimizers) == {"net", "aux", "discriminator"}
    start = checkpoint("runs/quickstart")["models"]["model"]["g_s.0.weight"]
    assert 0 < (saved["models"]["model"]["g_s.0.weight"] - start).abs().max() < 0.1


@pytest.mark.slow
def test_the_loss_that_was_asked_for_is_the_one_that_trains(train, photos):
    theirs = ["task={loss: RateDistortionLoss, distortion: ms-ssim, lmbda: 9}", "steps=1"]
    metrics = train(*theirs, "loaders.train.crop=192").epoch_metrics["valid"]
    assert metrics["loss"] == pytest.approx(
        metrics["bpp_estimate"] + 9 * (1 - metrics["ms_ssim_loss"])
    )

    given = {"model": ScaleHyperprior(4, 4), "loaders": {"valid": {"path": str(photos)}}}
    runner = CompressionRunner(engine="cpu")
    runner.train(**given, task="image", criterion=RateDistortionLoss(0.5))
    metrics = runner.epoch_metrics["valid"]
    assert metrics["loss"] == pytest.approx(
        metrics["bpp_estimate"] + 0.5 * 255**2 * metrics["mse_loss"]
    )
    with pytest.raises(InputError, match="a loss of its own"):
        runner.train(**given, task=ImageTask(given["model"]), criterion=RateDistortionLoss(0.5))
