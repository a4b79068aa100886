"""Steps that several networks apply to cells and labels before embedding them."""

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import InputError
from hooked_tabular.families.shared.base import Groups
from hooked_tabular.system.devices import in_float64

Slots = Float[Tensor, "batch row group slot"]

NAN_FLAG = -2.0
CELL_LIMIT = 100.0
"""Where standardised cells are clipped."""


def precise(x: Tensor, weight: Tensor) -> Tensor:
    """`x` in the weights' dtype, but never in less than float32."""
    return x.to(torch.promote_types(weight.dtype, torch.float32))


def refuse(cells: Bool[Tensor, "..."], what: str) -> None:
    """Refuse raw inputs that the publisher's network has no answer for."""
    if not cells.is_meta and cells.any():
        raise InputError(
            f"This network cannot take {what}. Pass a Table, whose encoding avoids that."
        )


def adjacent_names(columns: Sequence[Hashable], size: int) -> Groups:
    return tuple(tuple(columns[i : i + size]) for i in range(0, len(columns), size))


def adjacent_slots(x: Float[Tensor, "batch row column"], size: int) -> Slots:
    """Runs of adjacent columns, the last padded with zeros."""
    padded = F.pad(x, (0, -x.shape[-1] % size))
    return rearrange(padded, "batch row (group slot) -> batch row group slot", slot=size)


def varies(x: Slots) -> Bool[Tensor, "batch 1 group slot"]:
    """Whether any row, test rows included, differs from the first. NaN differs from itself."""
    return (x[:, 1:] != x[:, :1]).any(dim=1, keepdim=True)


def group_gain(x: Slots) -> Float[Tensor, "batch 1 group 1"]:
    """The factor that makes up for a group's constant slots."""
    return (x.shape[-1] / varies(x).sum(dim=-1, keepdim=True).clamp(min=1)).sqrt()


def impute(x: Float[Tensor, "batch row *column"], n_context: int) -> Tensor:
    """Fill non-finite cells with the mean of the finite context cells, or 0 if there are none."""
    finite = x.isfinite()
    total = sum_rows(torch.where(finite, x, 0)[:, :n_context])
    return torch.where(finite, x, total / sum_rows(finite[:, :n_context]).clamp(min=1))


def centre(x: Slots, n_context: int, correction: int = 1) -> tuple[Slots, Slots]:
    """The cells less the context's mean, and the context's variance."""
    centred = x - sum_rows(x[:, :n_context]) / n_context
    return centred, sum_rows(centred[:, :n_context].square()) / max(n_context - correction, 1)


def exact_moments(
    x: Float[Tensor, "batch row *column"], n_context: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The context's mean and deviation, and how far rounding in `x`'s dtype can move a cell from
    the mean. In float64 on the CPU, and so the same in any order."""
    context = in_float64(x.detach()[:, :n_context])
    mean = context.mean(dim=1, keepdim=True)
    std = ((context - mean).square().sum(dim=1, keepdim=True) / max(n_context - 1, 1)).sqrt()
    return mean, std, torch.finfo(x.dtype).eps * (mean.abs() + std)


def deviation(variance: Slots, if_constant: float) -> Slots:
    """The square root, written so that its gradient is finite where the variance is 0."""
    constant = variance == 0
    return torch.where(constant, if_constant, variance.masked_fill(constant, 1).sqrt())


def sum_rows(x: Float[Tensor, "batch row *column"]) -> Float[Tensor, "batch 1 *column"]:
    """Sum each table alone. Rounding decides whether an imputed column counts as constant, and
    the order of a batched sum would make it depend on the batch."""
    return torch.stack([table.sum(dim=0, keepdim=True) for table in x])


def flagged_labels(
    y: Float[Tensor, "batch context_row"], n_test: int
) -> Float[Tensor, "batch row 2"]:
    """Each row's label and flag. A test row gets the context's mean, flagged as missing."""
    padded = F.pad(y, (0, n_test), value=torch.nan)
    return torch.stack([impute(padded, y.shape[1]), NAN_FLAG * padded.isnan()], dim=-1)


def label_width(cfg: ModelConfig) -> int:
    return cfg.d_out if cfg.task == "classification" else 1


def context_labels(inputs: Inputs, cfg: ModelConfig) -> Float[Tensor, "batch context_row width"]:
    """One-hot classes, or the target as it is: the input of a label embedding."""
    if cfg.task == "classification":
        return F.one_hot(inputs.class_index(inputs.y_context), cfg.d_out)
    return inputs.y_context[..., None]


def with_test_rows(
    context: Float[Tensor, "batch context_row d_model"],
    unknown: Float[Tensor, "1 d_model"],
    n_test: int,
) -> Float[Tensor, "batch row d_model"]:
    """Embedded context labels, followed by one learned vector for every test row."""
    return torch.cat([context, unknown.expand(len(context), n_test, -1)], dim=1)
