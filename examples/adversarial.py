"""Adversarial fine-tuning: a codec and a critic take turns in each step.

compressai-runner train --config quickstart
compressai-runner train --config examples/adversarial.yaml
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from compressai_runner import CompressionRunner, ImageTask


class Critic(nn.Sequential):
    """Scores each patch of an image: high for a photo, low for a reconstruction."""

    def __init__(self, width: int = 32) -> None:
        super().__init__(
            nn.Conv2d(3, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(2 * width, 1, 3, padding=1),
        )


class AdversarialRunner(CompressionRunner):
    task: ImageTask

    def __init__(self, weight: float = 0.05) -> None:
        super().__init__()
        self.weight = weight

    def train_step(self, batch: Tensor) -> dict[str, Any]:
        critic = self.models["critic"]
        output = self.task.forward(batch)
        metrics = self.task.score(output, batch)

        metrics["fooling_loss"] = F.softplus(-critic(output["x_hat"])).mean()
        codec_loss = metrics["loss"] + metrics["aux_loss"] + self.weight * metrics["fooling_loss"]
        self.update(codec_loss, "net", "aux")

        real, fake = critic(batch), critic(output["x_hat"].detach())
        metrics["critic_loss"] = F.softplus(-real).mean() + F.softplus(fake).mean()
        self.update(metrics["critic_loss"], "critic")

        self._update_batch_metrics(metrics)
        return metrics
