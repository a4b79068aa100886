"""Ready-made hooks. Each function returns a hook, to pair with a name:

    model.run_with_hooks(table, [("blocks.2.sample_attn.hook_z", ablate(heads=1, rows="test"))])

Each takes `rows`, `tokens`, `heads`, `neurons` and `latents`, which confine it as in
`sweeps.Where`. All can be pickled, if what they are given can.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hooked_tabular import ablations
from hooked_tabular.core.hooks import HookFunction, HookPoint
from hooked_tabular.core.run import Edit
from hooked_tabular.core.selection import AXES, Where, axis_of
from hooked_tabular.errors import InputError, check_choice
from hooked_tabular.model.cache import ActivationCache

Vector = Float[Tensor, " width"]
VectorLike = Vector | Float[np.ndarray, " width"]


@dataclass(frozen=True)
class _Confined:
    edit: Callable[[Tensor, HookPoint], Tensor]
    where: Where

    def __call__(self, x: Tensor, hook: HookPoint) -> Tensor:
        mask, untouched = self.where.mask(hook, hook.layout), x.clone()
        edited = self.edit(x, hook)  # which may work in place
        return Edit(x if edited is None else edited, mask)(untouched)


def confine(edit: Callable[[Tensor, HookPoint], Tensor], **where: Any) -> HookFunction:
    """A hook that takes `edit`'s result on a part of the activation, and leaves the rest."""
    return _Confined(edit, _where(where))


def scale(factor: float, **where: Any) -> HookFunction:
    """Multiply. On `hook_out` this is a gain on the sublayer."""
    return confine(partial(_scaled, factor), **where)


def ablate(
    with_: Literal["zero", "mean"] | ActivationCache = "zero", seed: int = 0, **where: Any
) -> HookFunction:
    """Replace with zeros, with the mean over rows of the same role, or with vectors of the same
    role that are drawn from a donor run's whole cache."""
    if isinstance(with_, ActivationCache):
        return confine(partial(_resampled, with_, seed), **where)
    if not isinstance(with_, str) or with_ not in ("zero", "mean"):
        raise InputError(f'Ablate with "zero", "mean" or a donor run\'s cache, not {with_!r}.')
    return confine(_zeros if with_ == "zero" else partial(_means, where.get("rows")), **where)


def noise(std: float, seed: int = 0, **where: Any) -> HookFunction:
    """Add Gaussian noise, which is the same on every run and differs between hook points."""
    return confine(partial(_noisy, std, seed), **where)


def steer(vector: VectorLike, strength: float = 1.0, **where: Any) -> HookFunction:
    """Add `strength * vector`."""
    return confine(partial(_steered, _tensor(vector), strength), **where)


def project_out(
    direction: VectorLike, centre: VectorLike | None = None, **where: Any
) -> HookFunction:
    """Set the component along a direction to zero, or to that of `centre`, such as the mean."""
    direction = _tensor(direction)
    if not direction.any():
        raise InputError("The direction to project out is zero.")
    centre = torch.zeros_like(direction) if centre is None else _tensor(centre)
    return confine(partial(_projected, direction, centre), **where)


def difference_of_means(
    vectors: Float[Tensor | np.ndarray, "row width"], group: Bool[Tensor, " row"] | Any
) -> Vector:
    """A steering vector: the mean of the rows in the group, minus the mean of the others."""
    vectors = _tensor(vectors)
    group = torch.tensor(list(group), device=vectors.device)
    if vectors.ndim != 2 or group.shape != vectors.shape[:1] or group.dtype != torch.bool:
        raise InputError(
            "Expected [row, width] vectors and one True or False for each row, not "
            f"{tuple(vectors.shape)} and {tuple(group.shape)} of {group.dtype}."
        )
    if group.all() or not group.any():
        raise InputError("The group must hold some of the rows, and not all.")
    return vectors[group].mean(dim=0) - vectors[~group].mean(dim=0)


def random_direction(like: VectorLike, seed: int = 0) -> Vector:
    """A control: a vector of the same length that points anywhere."""
    like = _tensor(like)
    vector = _normal(like, seed)
    return vector * (like.norm() / vector.norm())


def force_pattern(weights: Tensor | np.ndarray | None = None, **where: Any) -> HookFunction:
    """For `hook_pattern`: attend by these weights, or uniformly.

    The weights broadcast against the pattern, and are scaled to sum to 1 over its keys.
    """
    return confine(partial(_forced, None if weights is None else _tensor(weights)), **where)


def splice(
    module: Callable[[Tensor], Tensor], keep_error: bool = False, **where: Any
) -> HookFunction:
    """Replace each vector with `module(vector)`, such as a sparse autoencoder's reconstruction.

    The module gets `[position, width]` in its own precision, for the chosen rows and tokens only.
    On `hook_z` and its kin, a vector is the chosen heads end to end, as `collect` has it. With
    `keep_error` the run's values and gradients stay as they were, and the module's parts get
    the gradient that its output would.
    """
    return partial(_spliced, module, keep_error, _where(where))


def _scaled(factor: float, x: Tensor, hook: HookPoint) -> Tensor:
    return x * factor


def _zeros(x: Tensor, hook: HookPoint) -> Tensor:
    return torch.zeros_like(x)


def _means(rows: Any, x: Tensor, hook: HookPoint) -> Tensor:
    _check_roles(hook)
    return ablations.role_means(x, hook.layout, rows)


def _resampled(donor: ActivationCache, seed: int, x: Tensor, hook: HookPoint) -> Tensor:
    _check_roles(hook)
    source, layout = donor[hook.name].to(x), donor.layout_of(hook.name).whole
    hook.check_shape(source, layout)
    return ablations.draw_by_role(source, layout, hook.layout, _seeds(seed, hook))


def _noisy(std: float, seed: int, x: Tensor, hook: HookPoint) -> Tensor:
    return x + std * _normal(x, hash(_seeds(seed, hook)))


def _steered(vector: Vector, strength: float, x: Tensor, hook: HookPoint) -> Tensor:
    return x + strength * _fitted(vector, x, hook)


def _projected(direction: Vector, centre: Vector, x: Tensor, hook: HookPoint) -> Tensor:
    unit = _fitted(direction / direction.norm(), x, hook)
    along = ((x - _fitted(centre, x, hook)) * unit).sum(list(range(-unit.ndim, 0)), keepdim=True)
    return x - along * unit


def _forced(weights: Tensor | None, x: Tensor, hook: HookPoint) -> Tensor:
    if hook.kind != "pattern":
        raise InputError(f"force_pattern belongs on a hook_pattern, not on {hook.name!r}.")
    try:
        forced = torch.ones_like(x) if weights is None else weights.to(x).expand_as(x)
    except RuntimeError as error:
        raise InputError(f"The weights do not fit {hook.name!r}: {error}") from None
    total = forced.sum(dim=-1, keepdim=True)
    if (forced < 0).any() or not (total > 0).all():
        raise InputError("Attention weights must be non-negative, and not all zero for a query.")
    return forced / total


def _spliced(
    module: Callable[[Tensor], Tensor], keep_error: bool, where: Where, x: Tensor, hook: HookPoint
) -> Tensor:
    picked = [torch.arange(n) for n in x.shape]
    for dimension in set(where.dimensions) - {"neuron", "latent"}:
        picked[axis_of(hook, dimension)] = where.indices(hook, hook.layout, dimension)
    n_positions = x.ndim - _vector_axes(hook)
    n_indexed = x.ndim - 1 if where.heads is not None else n_positions
    index = tuple(i.to(x.device) for i in torch.meshgrid(*picked[:n_indexed], indexing="ij"))
    part = x[index]
    flat = part.flatten(n_positions).flatten(0, n_positions - 1)
    if keep_error:
        flat = flat.detach().requires_grad_(torch.is_grad_enabled())
    out = _through(module, flat, hook).to(x).reshape(part.shape)
    new = x.index_put(index, part + (out - out.detach()) if keep_error else out)
    units = Where(neurons=where.neurons, latents=where.latents)
    return Edit(new, units.mask(hook, hook.layout))(x)


def _through(module: Callable[[Tensor], Tensor], flat: Tensor, hook: HookPoint) -> Tensor:
    weights = chain(module.parameters(), module.buffers()) if isinstance(module, nn.Module) else ()
    given = flat.to(next((w for w in weights if w.is_floating_point()), flat))
    try:
        out = module(given)
    except RuntimeError as error:
        raise InputError(
            f"The module at {hook.name!r} failed on {len(given)} vectors of width "
            f"{given.shape[1]} in {given.dtype}: {error}"
        ) from error
    if not isinstance(out, Tensor) or out.shape != flat.shape:
        raise InputError(f"The module at {hook.name!r} must return one {tuple(flat.shape)} tensor.")
    return out


def _where(choices: dict[str, Any]) -> Where:
    for name in choices:
        check_choice("A way to confine a hook", name, [f"{dimension}s" for dimension in AXES])
    return Where(**choices)


def _check_roles(hook: HookPoint) -> None:
    if hook.axes[:3] != ("batch", "row", "token"):
        raise InputError(f"Roles need [batch, row, token, …], which {hook.name!r} is not.")


def _seeds(seed: int, hook: HookPoint) -> tuple[int, int]:
    return seed, zlib.crc32(hook.name.encode())


def _normal(like: Tensor, seed: int) -> Tensor:
    """The same numbers on any device, and under any default dtype."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _tensor(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    return tensor if tensor.is_floating_point() else tensor.float()


def _vector_axes(hook: HookPoint) -> int:
    """How many of the last axes make one position's vector."""
    return 2 if hook.axes[-2] == "head" else 1


def _fitted(vector: Vector, x: Tensor, hook: HookPoint) -> Tensor:
    """Where there are heads, a vector is for each one, or for all of them end to end."""
    for shape in (x.shape[-1:], x.shape[-_vector_axes(hook) :]):
        if vector.shape == (shape.numel(),):
            return vector.to(x).reshape(shape)
    raise InputError(
        f"{hook.name!r} has width {x.shape[-1]}, and the vector is {tuple(vector.shape)}."
    )
