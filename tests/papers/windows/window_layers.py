"""Layers of the window-attention codec."""

import torch
import torch.nn.functional as F
from torch import nn


def ste_round(x):
    return torch.round(x) - x.detach() + x


class Shortcut(nn.Conv2d):
    """A strided 1x1 convolution with a gain."""

    def __init__(self, in_ch, out_ch):
        super().__init__(in_ch, out_ch, 1, stride=2)
        self.gain = 0.5

    def forward(self, x):
        return F.conv2d(x, self.weight * self.gain, self.bias, self.stride)


class Down(nn.Module):
    def __init__(self, in_ch, out_ch):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(in_ch, out_ch, 3, 2, 1), nn.GELU(), nn.Conv2d(out_ch, out_ch, 3, 1, 1)
        )
        self.shortcut = Shortcut(in_ch, out_ch)

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def up(in_ch, out_ch):
    return nn.Sequential(nn.Conv2d(in_ch, 4 * out_ch, 3, 1, 1), nn.PixelShuffle(2))


class WindowAttention(nn.Module):
    def __init__(self, dim, window, drop_path=0.0):
        super().__init__()
        self.window, self.drop_path = window, drop_path
        self.norm = nn.LayerNorm(dim)
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.bias_table = nn.Parameter(torch.zeros(2 * window * window - 1))
        places = torch.arange(window * window)
        self.register_buffer("bias_index", places[:, None] - places + window * window - 1)

    def forward(self, x):
        B, C, H, W = x.shape
        w = self.window
        tokens = x.view(B * C, H // w, w, W // w, w).view(B, C, H // w, w, W // w, w)
        tokens = tokens.permute(0, 2, 4, 3, 5, 1).reshape(-1, w * w, C)
        q, k, v = self.qkv(self.norm(tokens)).chunk(3, -1)
        scores = q @ k.transpose(1, 2) * C**-0.5 + self.bias_table[self.bias_index]
        out = self.proj(scores.softmax(-1) @ v).view(B, H // w, W // w, w, w, C)
        out = out.permute(0, 5, 1, 3, 2, 4).reshape(B, C, H, W)
        if self.training and self.drop_path:
            out = out * (torch.rand(B, 1, 1, 1, device=x.device) > self.drop_path)
        return x + out
