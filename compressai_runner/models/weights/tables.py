"""Builds or checks the entropy coding tables of a model that was loaded from a file."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from compressai_runner.models.entropy import bottlenecks, entropy_models
from compressai_runner.models.faults import calling
from compressai_runner.models.weights.architectures import is_tested
from compressai_runner.models.weights.state_dicts import load_weights
from compressai_runner.models.weights.updating import cumulative_logits, make_codable, update_tables
from compressai_runner.support.errors import InputError
from compressai_runner.user_code.sources import device_guard

_MAX_MASS_OUTSIDE = 1e-4


@torch.no_grad()
def make_tables(model: nn.Module, source: str) -> None:
    """Build fresh coding tables, as stock CompressAI does if the quantiles were trained.

    Where the stored quantiles leave too much probability outside them, as untrained ones do, the
    tail quantiles are solved first. The medians are kept, because `forward` rounds around them.
    """
    if broken := [name for name, p in model.named_parameters() if not p.isfinite().all()]:
        raise InputError(f"{source} has NaN or infinite weights, as in {broken[0]}.")
    stored = {module: module.quantiles.clone() for module in bottlenecks(model).values()}
    make_codable(model)
    for module, quantiles in stored.items():
        below = cumulative_logits(module, quantiles).sigmoid()
        covered = below[..., :1] + 1 - below[..., 2:] < _MAX_MASS_OUTSIDE
        module.quantiles[..., 1] = quantiles[..., 1]
        module.quantiles.copy_(quantiles.where(covered, module.quantiles))
    _update(model)


def _update(model: nn.Module) -> None:
    with device_guard(model), calling(model, "update"):
        update_tables(model)


def freeze_tables(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Keep the coding tables stored in `weights`, and check that they are valid.

    The model must already hold `weights`. Tables that were built again might differ from these.
    """
    if not is_tested(type(model)):
        _update(model)  # `update` may also set state that is not in the state dict
        load_weights(model, weights, source)
    # The native coder indexes with these numbers, and checks none of them.
    for name, module in entropy_models(model).items():
        # Papers' copies of CompressAI's classes may lack the public names of these.
        cdfs, lengths = module._quantized_cdf, module._cdf_length.long()  # noqa: SLF001
        offsets = module._offset  # noqa: SLF001
        if not cdfs.numel():  # CompressAI itself refuses to code without tables
            continue
        rows = len(getattr(module, "quantiles", getattr(module, "scale_table", cdfs)))
        valid = (
            cdfs.ndim == 2
            and lengths.shape == offsets.shape == cdfs.shape[:1]
            and len(cdfs) >= rows
            and ((lengths >= 2) & (lengths <= cdfs.shape[1])).all()
            and (offsets.abs() < 2**24).all()
            and (cdfs[:, 0] == 0).all()
            and (cdfs.gather(1, lengths[:, None] - 1) == 2**16).all()
            and (cdfs.diff() > 0)[torch.arange(1, cdfs.shape[1]) < lengths[:, None]].all()
        )
        if not valid:
            raise InputError(f"the tables of {name} in {source} are not valid. Export it again.")
