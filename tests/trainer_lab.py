"""A lab that uses CompressAI-Trainer: its Hydra folder, and runs that stock Catalyst trains."""

import shutil
from pathlib import Path

import hydra
import torch
from catalyst import dl
from compressai import registry
from helpers import write_tree
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

SET = """
    type: ImageFolder
    config: {{root: "${{paths.datasets}}/{}", split: {}}}
    loader: {{shuffle: {}, batch_size: {}, num_workers: 0}}
    settings: {{patch_size: [64, 64]}}
    transforms: [{}{{ToTensor: {{}}}}]
    meta: {{identifier: {}, num_samples: {}, steps_per_epoch: null}}
"""
CROP = '{{{}Crop: {{size: "${{....settings.patch_size}}"}}}}, '
CONF = {
    "conf/example.yaml": """
        defaults:
          - {paths: default}
          - {engine: default}
          - {runner: ImageCompressionRunner}
          - {scheduler: plateau}
          - {dataset@dataset.train: photos/train}
          - {dataset@dataset.valid: photos/valid}
          - {dataset@dataset.infer: kodak}
          - _self_
        exp: {name: lab}
        model: {name: bmshj2018-hyperprior}
        hp: {N: 4, M: 6}
        criterion: {type: RateDistortionLoss, lmbda: null}
        optimizer:
          type: net_aux
          net: {type: Adam, lr: 1e-3}
          aux: {type: Adam, lr: 1e-2}
          grad_clip: {max_norm: 1.0}
        misc: {device: cpu, seed: 1234, compile: false, cudnn: {benchmark: true}}
        env:
          aim: {repo: "${paths.aim}", run_hash: null}
          git: {compressai: {version: ""}}
    """,
    "conf/paths/default.yaml": """
        datasets: ./data
        _common_root: ./logs
        aim: ${._common_root}/aim/main
        runs_root: ${._common_root}/runs
        _run_root: ${.runs_root}/${env.aim.run_hash}
        checkpoint: null
        model_checkpoint: null
    """,
    "conf/engine/default.yaml": """
        logdir: ${paths._run_root}/engine
        num_epochs: 1
        check: false
        callbacks:
          - {type: SchedulerCallback, scheduler_key: net, mode: null, loader_key: valid,
             metric_key: loss}
          - {type: CheckpointCallback, logdir: "${paths._run_root}/checkpoints", loader_key: valid,
             metric_key: loss, minimize: true, mode: runner, resume_runner: "${paths.checkpoint}"}
          - {type: EarlyStoppingCallback, patience: 3, loader_key: valid, metric_key: loss,
             minimize: true, min_delta: 1e-4}
    """,
    "conf/runner/ImageCompressionRunner.yaml": "type: ImageCompressionRunner",
    "conf/runner/Edges.yaml": "{type: EdgeRunner, weight: 20}",
    "conf/scheduler/plateau.yaml": "net: {type: ReduceLROnPlateau, mode: min}",
    "conf/scheduler/cycle.yaml": """
        net: {type: OneCycleLR, max_lr: "${optimizer.net.lr}", steps_per_epoch: 1,
              epochs: "${engine.num_epochs}"}
    """,
    "conf/dataset/photos/train.yaml": SET.format(
        "photos", "train", True, 2, CROP.format("Random"), "null", 4
    ),
    "conf/dataset/photos/valid.yaml": SET.format(
        "photos", "valid", False, 2, CROP.format("Center"), "null", 1
    ),
    "conf/dataset/kodak.yaml": SET.format("kodak", "test", False, 1, "", "image/kodak", 1),
}


def set_up(photos):
    write_tree(CONF)
    parts = {"photos/train": [f"train/{n}.png" for n in range(4)]}
    parts |= {"photos/valid": ["test/1.png"], "kodak/test": ["test/0.png"]}
    for folder, names in parts.items():
        Path("data", folder).mkdir(parents=True)
        for name in names:
            shutil.copy(photos / name, Path("data", folder))


def stored(name, *overrides):
    """Write a run's config as the Trainer does, unresolved, and return it."""
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base=None):
        conf = hydra.compose(
            "example", ["criterion.lmbda=0.02", f"env.aim.run_hash={name}", *overrides]
        )
    for each in conf.dataset.values():
        each.meta.steps_per_epoch = -(-each.meta.num_samples // each.loader.batch_size)
    write_tree({f"logs/runs/{name}/configs/config.yaml": OmegaConf.to_yaml(conf)})
    return conf


class Runner(dl.Runner):
    """The step of CompressAI's papers: the clipped main loss, and then the auxiliary one."""

    def on_loader_start(self, runner):
        super().on_loader_start(runner)
        self.rows = []
        if self.is_infer_loader:
            self.model.update(force=True)

    def handle_batch(self, batch):
        row = {"loss": self.criterion(output := self.model(batch), batch)["loss"]}
        if self.is_train_loader:
            self.model.zero_grad()
            row["loss"].backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.hparams["clip"])
            self.optimizer["net"].step()
            self.model.aux_loss().backward()
            self.optimizer["aux"].step()
        if self.is_infer_loader:
            size = sum(len(each[0]) for each in self.model.compress(batch)["strings"])
            row["bpp"] = torch.tensor(8 * size / batch[0, 0].numel())
            row["psnr"] = -10 * (output["x_hat"].clamp(0, 1) - batch).square().mean().log10()
        self.rows.append(row)

    def on_loader_end(self, runner):
        for key in self.rows[0]:
            self.loader_metrics[key] = torch.stack([row[key] for row in self.rows]).mean().item()
        super().on_loader_end(runner)


def trained(name, *overrides):
    """Train a run with CompressAI's components and Catalyst's callbacks, and return its runner."""
    conf = OmegaConf.to_container(stored(name, *overrides), resolve=True)

    def built(table, spec, *arguments):
        return table[spec["type"]](*arguments, **{k: v for k, v in spec.items() if k != "type"})

    def loader(spec):
        steps = [registry.TRANSFORMS[k](**v) for t in spec["transforms"] for k, v in t.items()]
        transform = registry.TRANSFORMS["Compose"](steps)
        dataset = registry.DATASETS[spec["type"]](**spec["config"], transform=transform)
        return DataLoader(dataset, **spec["loader"])

    torch.manual_seed(conf["misc"]["seed"])
    model = registry.MODELS[conf["model"]["name"]](**conf["hp"])
    optimizers = registry.OPTIMIZERS["net_aux"](model, conf["optimizer"])
    runner = Runner()
    runner.train(
        model=model,
        criterion=built(registry.CRITERIONS, conf["criterion"]),
        optimizer=optimizers,
        scheduler={"net": built(registry.SCHEDULERS, conf["scheduler"]["net"], optimizers["net"])},
        loaders={key: loader(spec) for key, spec in conf["dataset"].items()},
        callbacks=[built(vars(dl), each) for each in conf["engine"]["callbacks"]],
        loggers={"tensorboard": dl.ILogger(False, False)},
        hparams={"clip": conf["optimizer"]["grad_clip"]["max_norm"]},
        num_epochs=conf["engine"]["num_epochs"],
        logdir=conf["engine"]["logdir"],
        cpu=True,
    )
    return runner


def logged(name, *overrides, losses=(1.0,), bpp=0.5, psnr=30.0):
    """Write a run's config and logs, without weights."""
    stored(name, *overrides)
    rows = "".join(f"{n},{loss}\n" for n, loss in enumerate(losses, 1))
    logs = f"logs/runs/{name}/engine/csv_logger"
    infer = f"step,bpp,ms-ssim-db,psnr\n{len(losses)},{bpp},99,{psnr}\n"
    write_tree({f"{logs}/valid.csv": f"step,loss\n{rows}", f"{logs}/infer.csv": infer})
    return Path("logs/runs", name)
