"""CompressAI-Trainer's configs."""

import os
import sys
from pathlib import Path

import pytest
import torch
import trainer_lab
from helpers import checkpoint, rows, write_tree
from omegaconf import OmegaConf
from PIL import Image

from compressai_runner import InputError, load_config, run_config
from compressai_runner.config.loading import to_yaml
from compressai_runner.config.trainer import composing
from compressai_runner.study.plan import load_study

QUIET = [f"callbacks.{name}=null" for name in ("provenance", "model_summary", "rd_plot")]
QUIET += ["callbacks.pictures=null", "loggers.aim=null", "loggers.tensorboard=null"]
NOISELESS = """
    import torch
    from compressai.entropy_models import EntropyBottleneck
    from compressai.models import CompressionModel
    from compressai.registry import register_model

    @register_model("noiseless")
    class Noiseless(CompressionModel):
        def __init__(self, N, M):
            super().__init__()
            self.entropy_bottleneck = EntropyBottleneck(M)
            self.g_a, self.g_s = torch.nn.Conv2d(3, N, 3, 1, 1), torch.nn.Conv2d(N, 3, 3, 1, 1)

        def forward(self, x):
            y = self.g_a(x)
            return {"x_hat": self.g_s(y), "likelihoods": {"y": y.sigmoid()}}
"""


@pytest.fixture(autouse=True)
def lab(photos, in_own_folder):
    trainer_lab.set_up(photos)


def translated(*overrides, file="conf/example.yaml"):
    return load_config(file, ["++criterion.lmbda=0.02", *overrides]).data


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [
        # The rate falls after each epoch, until the gains are too small to go on.
        (
            [
                "+scheduler.net={patience:0,threshold:0.99,factor:0.3}",
                "engine.callbacks.2.min_delta=8",
                "optimizer.grad_clip.max_norm=300",
                "++optimizer.net={type:SGD,lr:1e-5,momentum:0.5,nesterov:true}",
            ],
            range(4, 9),
        ),
        (["scheduler=cycle", "~optimizer.aux.lr", "engine.num_epochs=5"], [5]),
        (
            [
                *("scheduler=cycle", "engine.callbacks.0.mode=batch", "engine.num_epochs=4"),
                "scheduler.net.steps_per_epoch=${dataset.train.meta.steps_per_epoch}",
            ],
            [4],
        ),
    ],
    ids=["plateau and early stop", "a cycle by epochs", "a cycle by steps"],
)
@pytest.mark.slow
def test_a_translated_config_trains_the_weights_that_catalyst_does(overrides, epochs, forget):
    """Equal images and a model without noise leave nothing to chance but the first weights."""
    write_tree({"noiseless.py": NOISELESS})
    exec(Path("noiseless.py").read_text(), {"__name__": __name__})
    picture = Image.open("data/photos/train/0.png").resize((64, 64))
    for file in Path("data/photos/train").iterdir():
        picture.save(file)
    overrides = ["model.name=noiseless", "~dataset.infer", "engine.num_epochs=9", *overrides]
    theirs = trainer_lab.trained("old", *overrides)
    own = [*overrides, "criterion.lmbda=0.02", "imports=[noiseless]", *QUIET]
    ours = run_config(load_config("conf/example.yaml", own))
    assert ours.epoch_step == theirs.epoch_step and ours.epoch_step in epochs
    saved = checkpoint("logs/runs/lab")
    weights = saved["models"]["model"] | saved["training_weights"]["model"]  # with its quantiles
    for name, value in theirs.model.named_parameters():
        torch.testing.assert_close(weights[name], value, rtol=0, atol=2e-6, msg=name)
    loss = rows("logs/runs/lab", loader="valid")[-1]["loss"]
    assert loss == pytest.approx(theirs.experiment_metrics[ours.epoch_step]["valid"]["loss"], 1e-4)


def test_a_stored_config_its_hydra_folder_and_the_printed_one_give_one_run():
    trainer_lab.stored("old")
    data = load_config("logs/runs/old/configs/config.yaml").data
    Path("mine.yaml").write_text(to_yaml(data))
    assert data == translated() == load_config("mine.yaml").data
    assert data["loaders"]["train"] == {
        "path": "./data/photos/train",
        "split": ".",
        "crop": 64,
        "batch_size": 2,
        "augment": [],
        "workers": 0,
    }


def test_overrides_reach_hydra_or_the_translation_by_their_key():
    data = translated(
        *("hp.N=8", "model.M=10", "model.name=mbt2018", "engine.num_epochs=3", "name=x"),
        *("engine.device=auto", "+criterion.metric=ms-ssim", "~optimizer.grad_clip"),
        "dataset.train.transforms=[{RandomCrop:{size:128}},{RandomVerticalFlip:{}},{ToTensor:{}}]",
        *("engine.callbacks.2=null", "+wide.rate=0.5", "optimizer.net.lr=${wide.rate}"),
    )
    assert data["model"] == {"type": "mbt2018", "N": 8, "M": 10}
    assert (data["epochs"], data["name"], data["engine"]["device"]) == (3, "x", "auto")
    assert data["task"]["distortion"] == "ms-ssim" and "early_stop" not in data["callbacks"]
    assert [data["optimizers"]["net"][key] for key in ("clip", "lr")] == [0, 0.5]
    assert [data["loaders"]["train"][key] for key in ("crop", "augment")] == [128, ["vflip"]]


def test_an_experiment_below_the_groups_finds_them_and_can_be_swept():
    write_tree({"conf/papers/a.yaml": "# @package _global_\ndefaults: [/example]\nhp: {N: 7}"})
    study = load_study("conf/papers/a.yaml", ["++criterion.lmbda=1", "sweep.task.lmbda=[0.1,0.2]"])
    found = [(m.config.data["model"]["N"], m.config.data["task"]["lmbda"]) for m in study.members]
    assert found == [(7, 0.1), (7, 0.2)]


def test_every_key_without_a_counterpart_is_refused_by_name_at_once():
    faults = {
        "runner=Edges": "runner.type: .*migrating.md#a-runner-of-your-own",
        "+lab.warmup=5": "lab.warmup",
        "+optimizer.grad_clip.norm_type=1": "optimizer.grad_clip.norm_type",
        "+scheduler.aux={type:StepLR}": "scheduler.aux.type",
        "+dataset.train.loader.drop_last=true": "dataset.train.loader.drop_last",
        "dataset.train.loader.shuffle=false": "dataset.train.loader.shuffle",
        "+dataset.train.transforms.0.RandomCrop.padding=4": "transforms.0.RandomCrop.padding",
        "dataset.valid.transforms=[{Resize:{size:64}}]": "dataset.valid.transforms.0: Resize",
        "engine.callbacks.2.type=TimerCallback": "engine.callbacks.2: TimerCallback",
        "engine.check=true": "engine.check: .*--dry-run",
        "paths.checkpoint=last.pth": "paths.checkpoint: .*paths.model_checkpoint",
        "+hp.norm=null": "hp.norm: null",
        "criterion.lmbda=null": "criterion.lmbda: .*one number",
    }
    with pytest.raises(InputError) as caught:
        translated(*faults)
    for pattern in (*faults.values(), "runner.weight"):
        caught.match(pattern)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"paths.datasets": "${oc.env:SECRET}"}, r"paths.datasets is .*\+\+KEY"),
        ({"exp.name": "${oc.decode:${oc.env:SECRET,x}}"}, "exp.name is"),
        ({"exp.name": "${run:1}"}, "exp.name is"),
        ({"paths.a": "$", "exp.name": "${paths.a}{env:SECRET}"}, "exp.name: .*interpolation"),
        ({"model.name": "foreign.Net"}, "model.name: it would be imported"),
        ({"hp.type": "foreign.Net"}, "hp.type"),
        ({"criterion.type": "foreign.py:Net"}, "criterion.type: it would be imported"),
        ({"dataset.train.type": "Own", "dataset.train.config.type": "foreign.Net"}, "config.type"),
        ({"hydra.searchpath": ["pkg://foreign"]}, "hydra.searchpath"),
        ({"paths.aim": "aim://127.0.0.1:1"}, "paths.aim"),
    ],
)
def test_a_foreign_config_gets_no_code_and_no_variable(change, message, monkeypatch):
    conf, calls = trainer_lab.stored("old"), []
    OmegaConf.set_struct(conf, False)
    for key, value in change.items():
        OmegaConf.update(conf, key, value)
    write_tree({"foreign.yaml": OmegaConf.to_yaml(conf), "foreign.py": "raise SystemExit"})
    monkeypatch.setenv("SECRET", "swordfish")
    monkeypatch.syspath_prepend(".")
    OmegaConf.register_new_resolver("run", calls.append, replace=True)
    with pytest.raises(InputError, match=message) as caught:
        load_config("foreign.yaml")
    assert "swordfish" not in str(caught.value) and not calls
    assert OmegaConf.has_resolver("run") and OmegaConf.clear_resolver("run")


def test_the_user_may_name_what_the_config_may_not():
    write_tree({"conf/own.yaml": "defaults: [example]\npaths: {datasets: '${oc.env:DATA}'}"})
    own = "paths.datasets=here", "model.name=net.py:Net"
    config = load_config("conf/own.yaml", ["criterion.lmbda=1", *own])
    assert config.data["loaders"]["valid"]["path"] == "here/photos/valid"
    assert config.data["model"]["type"] == "net.py:Net"
    assert config.file.resolve().parent == Path.cwd()  # which is where code is looked for


def test_the_trainers_other_data_sets_become_ours():
    write_tree({"both/sep_trainlist.txt": ""})
    loaders = translated(
        *("dataset.train.type=PreGeneratedMemmapDataset", "dataset.train.transforms=[]"),
        *("+dataset.train.config.image_size=[64,128]", "dataset.valid.type=Vimeo90kDataset"),
        *("dataset.infer.type=Vimeo90kDataset", "dataset.infer.config={root:both,split:valid}"),
    )["loaders"]
    file = os.path.join("./data/photos", "training.npy")
    assert loaders["train"]["dataset"] == {"type": "patches", "path": file, "image_size": [64, 128]}
    assert loaders["train"]["crop"] == [64, 128]
    assert (loaders["valid"]["path"], loaders["valid"]["split"]) == ("./data/photos", "valid")
    assert loaders["infer"]["dataset"]["type"] == "Vimeo90kDataset"  # for its triplets


def test_a_config_that_cannot_be_read_gets_a_short_error(monkeypatch):
    with pytest.raises(InputError, match=r"(?s)Could not find 'scheduler/step'.*plateau$"):
        translated("scheduler=step")
    chain = "".join(f"a{n}: ${{a{n + 1}}}${{a{n + 1}}}\n" for n in range(40))
    write_tree({"conf/endless.yaml": f"defaults: [example, _self_]\n{chain}a40: x"})
    monkeypatch.setattr(composing, "MAX_SECONDS", 0.3)
    with pytest.raises(InputError, match="to resolve"):
        translated(file="conf/endless.yaml")
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    with pytest.raises(InputError, match=r"needs the trainer extra.*hydra-core"):
        translated()
