"""Ready-made hooks. Each function returns a hook, to pair with a name:

    model.run_with_hooks(table, [("blocks.2.sample_attn.hook_z", ablate(heads=1, rows="test"))])

Each takes `rows`, `tokens`, `heads` and `neurons`, which confine it as in `selection.Where`.
"""

import zlib
from collections.abc import Callable
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hooked_tabular import ablations
from hooked_tabular.core.hooks import HookFunction, HookPoint
from hooked_tabular.core.selection import Where
from hooked_tabular.errors import InputError
from hooked_tabular.model.cache import ActivationCache

Direction = Float[Tensor, " width"]


def confine(edit: Callable[[Tensor, HookPoint], Tensor], **where: Any) -> HookFunction:
    """A hook that takes `edit`'s result on a part of the activation, and leaves the rest."""
    part = Where(**where)

    def hook(x: Tensor, hook: HookPoint) -> Tensor:
        return torch.where(part.mask(hook, hook.layout).to(x.device), edit(x, hook), x)

    return hook


def scale(factor: float, **where: Any) -> HookFunction:
    """Multiply. On `hook_out` this is a gain on the sublayer."""
    return confine(lambda x, hook: x * factor, **where)


def ablate(
    with_: Literal["zero", "mean"] | ActivationCache = "zero", seed: int = 0, **where: Any
) -> HookFunction:
    """Replace with zeros, with the mean over rows of the same role, or with vectors of the same
    role that are drawn from a donor run's whole cache."""
    if isinstance(with_, str) and with_ == "zero":
        return confine(lambda x, hook: torch.zeros_like(x), **where)
    if not isinstance(with_, ActivationCache) and with_ != "mean":
        raise InputError(f'Ablate with "zero", "mean" or a donor run\'s cache, not {with_!r}.')

    def replace(x: Tensor, hook: HookPoint) -> Tensor:
        if hook.axes[:3] != ("batch", "row", "token"):
            raise InputError(f"Roles need [batch, row, token, …], which {hook.name!r} is not.")
        if not isinstance(with_, ActivationCache):
            return ablations.role_means(x, hook.layout)
        source, source_layout = with_[hook.name].to(x), with_.layout_of(hook.name)
        hook.check_shape(source, source_layout)
        return ablations.draw_by_role(source, source_layout, hook.layout, _seeds(seed, hook))

    return confine(replace, **where)


def noise(std: float, seed: int = 0, **where: Any) -> HookFunction:
    """Add Gaussian noise, which is the same on every run and differs between hook points."""

    def add(x: Tensor, hook: HookPoint) -> Tensor:
        generator = torch.Generator().manual_seed(hash(_seeds(seed, hook)))
        return x + std * torch.randn(x.shape, generator=generator).to(x)

    return confine(add, **where)


def steer(vector: Direction, strength: float = 1.0, **where: Any) -> HookFunction:
    """Add `strength * vector`."""
    return confine(lambda x, hook: x + strength * _fitted(vector, x, hook), **where)


def project_out(
    direction: Direction, centre: Direction | None = None, **where: Any
) -> HookFunction:
    """Set the component along a direction to zero, or to that of `centre`, such as the mean."""
    if not direction.any():
        raise InputError("The direction to project out is zero.")

    def project(x: Tensor, hook: HookPoint) -> Tensor:
        unit = _fitted(direction / direction.norm(), x, hook)
        offset = x if centre is None else x - _fitted(centre, x, hook)
        return x - (offset @ unit)[..., None] * unit

    return confine(project, **where)


def difference_of_means(
    vectors: Float[Tensor, "row width"], group: Bool[Tensor, " row"] | Any
) -> Direction:
    """A steering vector: the mean of the rows in the group, minus the mean of the others."""
    group = torch.tensor(list(group), device=vectors.device)
    if vectors.ndim != 2 or group.shape != vectors.shape[:1] or group.dtype != torch.bool:
        raise InputError(
            "Expected [row, width] vectors and one True or False for each row, not "
            f"{tuple(vectors.shape)} and {tuple(group.shape)} of {group.dtype}."
        )
    if group.all() or not group.any():
        raise InputError("The group must hold some of the rows, and not all.")
    return vectors[group].mean(dim=0) - vectors[~group].mean(dim=0)


def random_direction(like: Direction, seed: int = 0) -> Direction:
    """A control: a vector of the same length that points anywhere."""
    vector = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)
    return vector * (like.norm() / vector.norm())


def force_pattern(weights: Tensor | None = None, **where: Any) -> HookFunction:
    """For `hook_pattern`: attend by these weights, or uniformly.

    The weights broadcast against the pattern, and are scaled to sum to 1 over its keys.
    """

    def force(x: Tensor, hook: HookPoint) -> Tensor:
        if not hook.name.endswith("hook_pattern"):
            raise InputError(f"force_pattern belongs on a hook_pattern, not on {hook.name!r}.")
        try:
            forced = torch.ones_like(x) if weights is None else weights.to(x).expand_as(x)
        except RuntimeError as error:
            raise InputError(f"The weights do not fit {hook.name!r}: {error}") from None
        total = forced.sum(dim=-1, keepdim=True)
        if (forced < 0).any() or not (total > 0).all():
            raise InputError(
                "Attention weights must be non-negative, and not all zero for a query."
            )
        return forced / total

    return confine(force, **where)


def splice(
    module: Callable[[Tensor], Tensor], keep_error: bool = False, **where: Any
) -> HookFunction:
    """Replace each vector with `module(vector)`, such as a sparse autoencoder's reconstruction.

    The module gets `[position, width]`. With `keep_error` the values stay as they were, while
    gradients flow through the module.
    """

    def through(x: Tensor, hook: HookPoint) -> Tensor:
        flat = x.flatten(end_dim=-2)
        out = module(flat)
        if not isinstance(out, Tensor) or out.shape != flat.shape:
            raise InputError(
                f"The module at {hook.name!r} must return one {tuple(flat.shape)} tensor."
            )
        return (out + (flat - out).detach() if keep_error else out).view_as(x)

    return confine(through, **where)


def _seeds(seed: int, hook: HookPoint) -> tuple[int, int]:
    return seed, zlib.crc32(hook.name.encode())


def _fitted(vector: Direction, x: Tensor, hook: HookPoint) -> Direction:
    if vector.shape != x.shape[-1:]:
        raise InputError(
            f"{hook.name!r} has width {x.shape[-1]}, and the vector is {tuple(vector.shape)}."
        )
    return vector.to(x)
