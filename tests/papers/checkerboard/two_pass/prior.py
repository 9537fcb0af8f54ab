"""A Laplace prior with tables of its own, and none of CompressAI's entropy models."""

import torch
import torch.nn.functional as F
from compressai._CXX import pmf_to_quantized_cdf
from torch import nn

REACH = 24


class LaplacePrior(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("levels", "cdf_table", "cdf_sizes", "cdf_offsets"):
            self.register_buffer(name, torch.Tensor())

    def forward(self, values, scales):
        laplace = torch.distributions.Laplace(torch.zeros_like(scales), scales)
        return (laplace.cdf(0.5 - values.abs()) - laplace.cdf(-0.5 - values.abs())).clamp(min=1e-9)

    def build(self, levels):
        symbols = torch.arange(-REACH, REACH + 1.0)
        pmfs = F.pad(self(symbols, levels[:, None].cpu()), (0, 1), value=1e-4)
        cdfs = [pmf_to_quantized_cdf(pmf.tolist(), 16) for pmf in pmfs]
        self.register_buffer("levels", levels)
        self.register_buffer("cdf_table", torch.IntTensor(cdfs))
        self.register_buffer("cdf_sizes", torch.IntTensor([len(cdf) for cdf in cdfs]))
        self.register_buffer("cdf_offsets", torch.IntTensor([-REACH] * len(cdfs)))

    def arguments(self, scales):
        indexes = torch.bucketize(scales.contiguous(), self.levels[:-1]).reshape(-1).cpu().numpy()
        return indexes, self.cdf_table.tolist(), self.cdf_sizes.tolist(), self.cdf_offsets.tolist()
