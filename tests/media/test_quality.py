import pytest
import pytorch_msssim
import torch
from coding import photo
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio

from compressai_runner.media import quality


@settings(max_examples=12)
@given(st.integers(161, 400), st.integers(161, 300), st.integers(1, 120))
def test_measures_in_strips_are_those_of_the_whole_image(height, width, noise):
    original, generator = photo(height, width), torch.Generator().manual_seed(noise)
    errors = (
        torch.randn(original.shape, generator=generator) * torch.linspace(0, noise, height)[:, None]
    )
    decoded = (original + errors + 9).clamp(0, 255).byte()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quality, "MAX_WHOLE", 0)
        patch.setattr(quality, "_STRIP_PIXELS", 5000)
        ms_ssim, psnr = quality.ms_ssim(original, decoded), quality.psnr(original, decoded)
    whole = pytorch_msssim.ms_ssim(original[None].float(), decoded[None].float())
    assert ms_ssim == pytest.approx(whole.item(), abs=5e-7)
    assert psnr == pytest.approx(peak_signal_noise_ratio(original.numpy(), decoded.numpy()))
