"""CompressAI's ssf2020 with few channels, which it has no arguments for."""

import torch
from compressai.models.video import ScaleSpaceFlow


class Small(ScaleSpaceFlow):
    def __init__(self, width=6):
        with torch.device("meta"):
            super().__init__()
        parts = self.img_encoder, self.img_decoder, self.img_hyperprior
        encoder, decoder, hyperprior = map(type, parts)
        for name, inputs, latents in (("img", 3, 1), ("res", 3, 2), ("motion", 6, 1)):
            setattr(self, f"{name}_encoder", encoder(inputs, width, width))
            setattr(self, f"{name}_decoder", decoder(3, latents * width, width))
            setattr(self, f"{name}_hyperprior", hyperprior(width, width))
