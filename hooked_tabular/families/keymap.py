"""Key maps: tables that say where each tensor of a publisher's file goes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from einops import EinopsError, rearrange
from torch import Tensor

from hooked_tabular.errors import CheckpointError, some


@dataclass(frozen=True)
class Key:
    """One stored tensor. Several targets split its first axis; none means that it is unused."""

    source: str
    targets: Sequence[str]
    axes: str | None = None
    """An einops pattern from the stored axes of one target to ours."""


def under(source: str, target: str, keys: Iterable[Key]) -> list[Key]:
    """The same keys below a prefix on each side."""
    return [
        replace(key, source=source + key.source, targets=[target + name for name in key.targets])
        for key in keys
    ]


def affine(source: str, target: str) -> list[Key]:
    """A weight and a bias that keep their shapes."""
    return [Key(f"{source}.{part}", [f"{target}.{part}"]) for part in ("weight", "bias")]


def check_names(expected: Iterable[str], found: Iterable[str]) -> None:
    """Fail, by name, on any tensor that is missing or left over."""
    wanted, present = set(expected), set(found)
    if wanted != present:
        raise CheckpointError(
            f"its tensors do not fit the architecture. Missing: {some(sorted(wanted - present))}. "
            f"Unexpected: {some(sorted(present - wanted))}"
        )


def convert(
    keys: Sequence[Key], tensors: Mapping[str, Tensor], ours: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Views of the publisher's tensors, under our names and in the shapes of `ours`."""
    unused = {key.source for key in keys if not key.targets}
    check_names({key.source for key in keys} - unused, set(tensors) - unused)
    converted: dict[str, Tensor] = {}
    for key in keys:
        if key.source in unused:
            continue
        stored = tensors[key.source]
        parts = [stored] if len(key.targets) == 1 else list(stored)
        try:
            parts = [rearrange(part, key.axes) if key.axes else part for part in parts]
        except EinopsError:
            parts = []
        if [part.shape for part in parts] != [ours[name].shape for name in key.targets]:
            raise CheckpointError(
                f"{key.source} has shape {tuple(stored.shape)}, which does not fit its config"
            )
        converted.update(zip(key.targets, parts, strict=True))
    return converted
