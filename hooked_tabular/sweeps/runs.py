"""Runs that analyses steer: recording values, freezing them, and stepping through the blocks."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from typing import TypeVar

from torch import Tensor
from tqdm import tqdm

from hooked_tabular.components.kernels import tile_elements
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.core.hooks import HookPoint, attached
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.errors import HookNameError, InputError, nearest
from hooked_tabular.model import HookedTabularTransformer

Values = dict[HookPoint, Tensor]
T = TypeVar("T")

PROGRESS_DELAY = 2
"""Seconds that a sweep runs before its bar appears."""


@contextmanager
def recording(points: Iterable[HookPoint], crop: Crop = WHOLE) -> Iterator[Values]:
    """Collect the value at each point, after any user hooks. The tensors must not be written to."""
    values: Values = {}

    def keep(before: Tensor, after: Tensor, point: HookPoint) -> None:
        values[point] = after if crop == WHOLE else crop(after).clone()

    with attached(point.observe(keep) for point in points):
        yield values


def sublayer_outputs(model: HookedTabularTransformer) -> list[HookPoint]:
    """The points that a frozen path holds still, in running order."""
    return [sublayer.hook_out for block in model.blocks for sublayer in block.sublayers.values()]


def watched(model: HookedTabularTransformer) -> bool:
    """Whether a hook would see what a sweep does to `blocks` and the head."""
    return model.unembed.hooked or any(block.hooked for block in model.blocks)


def batch_size(model: HookedTabularTransformer, layout: Layout) -> int:
    """How many variants of a run go through `blocks` together. A hook sees them one at a time."""
    stream = prod(model.unembed.hook_in.shape(layout))
    return 1 if watched(model) else max(1, tile_elements(model.device) // stream)


def in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def frozen_crop(model: HookedTabularTransformer, layout: Layout) -> Crop:
    """A frozen path matters only where the head reads, unless a user's hook must see it whole."""
    return WHOLE if watched(model) else model.unembed.needs(layout)


def owner(model: HookedTabularTransformer, point: HookPoint) -> Sublayer | None:
    """The sublayer that a point is in, if any."""
    path = point.name.split(".")
    module = model.get_submodule(".".join(path[:3])) if len(path) > 3 else None
    return module if isinstance(module, Sublayer) else None


def progress_bar(total: int, what: str, show: bool) -> tqdm:
    return tqdm(total=total, desc=what, disable=not show, delay=PROGRESS_DELAY)


def counted(batches: Iterable[Tensor], total: int, what: str, show: bool) -> Iterator[Tensor]:
    """The same batches, under a progress bar."""
    with progress_bar(total, what, show) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


class SteppedRun:
    """A run that advances through `blocks`, and holds only its current stream."""

    def __init__(self, model: HookedTabularTransformer, inputs: Inputs) -> None:
        self.model = model
        self.resid, self.layout = model.input_to_embed(inputs)
        self.layer = 0

    def step(self, layer: int, points: Collection[HookPoint]) -> tuple[Resid, Values]:
        """The input of block `layer`, and the values at its `points`. Layers must ascend."""
        for earlier in range(self.layer, layer):  # one at a time, so that each stream is let go
            self.resid = self.model.run_blocks(self.resid, self.layout, [earlier])
        start, self.layer = self.resid, layer + bool(points)
        with recording(points) as values:
            self.resid = self.model.run_blocks(start, self.layout, range(layer, self.layer))
        return start, values


def find_points(
    model: HookedTabularTransformer, site: str, layers: Iterable[int] | None = None
) -> list[HookPoint]:
    """The point with this full name, or the points of every layer given a name without its layer.

    That is "sample_attn.hook_z" for `blocks`, or "row_blocks.mlp.hook_out" for another stage.
    """
    by_site: dict[str, list[HookPoint]] = {}
    for name, point in model.hook_dict.items():
        stage, layer, *within = name.split(".")
        by_site[name] = [point]
        if layer.isdigit():
            for key in [[stage, *within], within][: 1 + (stage == "blocks")]:
                by_site.setdefault(".".join(key), []).append(point)
    if site not in by_site:
        raise HookNameError(f"No hook is named {site!r}. Nearest: {nearest(site, by_site)}.")
    points = by_site[site]
    if layers is not None:
        wanted = model.check_layers(layers, points[0].stage)
        points = [point for point in points if point.layer() in wanted]
    if not points:
        raise InputError(f"layers={layers!r} leaves nothing of {site!r}.")
    return points


def depth_points(model: HookedTabularTransformer) -> list[HookPoint]:
    """The stream at each depth: every block's input, then the last one's output."""
    return [*(block.hook_resid_pre for block in model.blocks), model.blocks[-1].hook_resid_post]
