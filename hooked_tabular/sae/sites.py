"""Where in a model a dictionary reads and writes."""

from typing import Literal, NamedTuple

from hooked_tabular.components.mlp import MLP
from hooked_tabular.core import names
from hooked_tabular.core.latents import LatentPoint, Region
from hooked_tabular.errors import InputError
from hooked_tabular.model import HookedTabularTransformer

RowRole = Literal["thinking", "context", "test"] | None
TokenRole = Literal["cls", "features", "label"] | None
ROLES = {"rows": ("thinking", "context", "test"), "tokens": ("cls", "features", "label")}


class Site(NamedTuple):
    """The vectors that a dictionary rebuilds, and the name of the point that it reads."""

    region: Region
    reads: str

    @property
    def name(self) -> str:
        return self.region.point.name


def check_roles(rows: RowRole, tokens: TokenRole) -> None:
    for argument, role in (("rows", rows), ("tokens", tokens)):
        if not (role is None or (isinstance(role, str) and role in ROLES[argument])):
            raise InputError(
                f"A dictionary serves tables of any shape, so {argument} is one of "
                f"{list(ROLES[argument])}, or None for all; not {role!r}."
            )


def find(
    model: HookedTabularTransformer,
    name: names.Name,
    rows: RowRole,
    tokens: TokenRole,
    transcoder: bool = False,
) -> Site:
    check_roles(rows, tokens)
    points = model.points
    point = points[names.resolve(name, points)]
    if isinstance(point, LatentPoint):
        raise InputError(f"{point.name!r} holds a dictionary's latents. Name the model's own site.")
    if not transcoder:
        return Site(Region(point, rows, tokens), point.name)
    mlp = model.get_submodule(point.name.rpartition(".")[0])
    if not isinstance(mlp, MLP) or point is not mlp.hook_out:
        raise InputError(
            f'The site of a transcoder is an MLP\'s output, such as "blocks.0.mlp.hook_out", '
            f"not {point.name!r}."
        )
    return Site(Region(point, rows, tokens), mlp.hook_in.name)
