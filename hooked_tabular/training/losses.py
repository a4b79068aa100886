"""The loss that suits each kind of head."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.components.readouts import BarDistribution, MeanOutput
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.training.batches import Batch


def loss(model: HookedTabularTransformer, batch: Batch) -> Float[Tensor, ""]:
    """Cross-entropy for classes, the pinball loss for quantiles, and else the error of the mean.

    A head with buckets adds their cross-entropy to that error.
    """
    output, readout = model(batch.inputs, grad=True), model.unembed.readout
    target = batch.target.to(output)
    if readout is None:
        return _cross_entropy(output, target[..., : output.shape[-1]])
    if isinstance(readout, MeanOutput) and (n_levels := output.shape[-1]) > 1:
        assert batch.inputs.y_test is not None
        levels = torch.arange(1, n_levels + 1).to(output) / (n_levels + 1)
        excess = batch.inputs.y_test.to(output)[..., None] - output
        return torch.maximum(levels * excess, (levels - 1) * excess).mean()
    error = F.huber_loss(readout(output), target, delta=2.0)
    if not isinstance(readout, BarDistribution):
        return error
    distance = readout.borders[1:-1] - target[..., None]
    if batch.noise is None:
        below = (distance > 0).to(output)
    else:
        below = torch.special.ndtr(distance / batch.noise.to(output)[..., None])
    shares = F.pad(F.pad(below, (1, 0), value=0), (0, 1), value=1).diff(dim=-1)
    return _cross_entropy(output, shares) + error


def _cross_entropy(
    logits: Float[Tensor, "batch row class"], target: Float[Tensor, "batch row class"]
) -> Float[Tensor, ""]:
    log_p = logits.log_softmax(dim=-1).masked_fill(target == 0, 0)  # an absent class has -inf
    return -(target * log_p).sum(dim=-1).mean()
