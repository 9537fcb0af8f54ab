"""Small real codecs and images, for the tests of codecs and evaluation."""

import skimage.data
import torch
from compressai.registry import MODELS
from PIL import Image


def photo(height=70, width=90, top=100):
    piece = skimage.data.astronaut()[top : top + height, 150 : 150 + width]
    return torch.from_numpy(piece).permute(2, 0, 1).contiguous()


def save(pixels, path):
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
    return path


def lively(name="bmshj2018-hyperprior", seed=0, **arguments):
    """Untrained, but with latents and scales that vary, as a trained model's do."""
    torch.manual_seed(seed)
    sizes = {"N": 6} if "cheng" in name else {"N": 6, "M": 12}
    sizes |= {"groups": [4, 8]} if "elic" in name else {}
    model = MODELS[name](**sizes | arguments).eval()
    with torch.no_grad():
        last = [p for p in model.g_a.parameters() if p.ndim == 4 and p.shape[-1] > 1]
        for weight in last[:1] if "cheng" in name or "elic" in name else last[-2:]:
            weight *= 10
        for key, weight in model.named_parameters():
            if ("h_a." in key or "h_s." in key) and weight.ndim == 4:
                weight *= 3
    return model


def ready(model):
    """Give a model its tables and masked weights, as loading it does."""
    model.update()
    for layer in model.modules():
        if hasattr(layer, "mask"):
            layer.weight.data *= layer.mask
    return model.eval()


def stock_round_trip(model, pixels):
    """The payload's size and the pixels, by CompressAI alone."""
    from compressai.ops import compute_padding

    padding, unpadding = compute_padding(*pixels.shape[1:], min_div=64)
    x = torch.nn.functional.pad(pixels[None] / 255, padding)
    with torch.no_grad():
        model(x)  # masks the context model's weights
        coded = model.compress(x)
        x_hat = model.decompress(coded["strings"], coded["shape"])["x_hat"]
    decoded = (torch.nn.functional.pad(x_hat, unpadding)[0] * 255).round().byte()
    return sum(len(string[0]) for string in coded["strings"]), decoded
