"""Key maps: tables that say where each tensor of a publisher's file goes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from einops import EinopsError, parse_shape, rearrange
from torch import Tensor

from hooked_tabular.errors import CheckpointError, some

TRANSPOSE = "d_out d_in -> d_in d_out"
INTO_HEADS = "(head d_head) d_model -> head d_model d_head"


@dataclass(frozen=True)
class Key:
    """One stored tensor. Several targets share its first axis; none means that it is unused.

    Attributes:
        source: The tensor's name in the file.
        targets: Its names in our `state_dict`.
    """

    source: str
    targets: Sequence[str]
    axes: str | None = None
    """An einops pattern from the stored axes to ours. Several targets are its first axis."""
    part: tuple[slice, ...] = ()
    """The part of the stored tensor that is meant, if not all of it."""
    times: str | None = None
    """A stored vector, such as a norm's weight, that is folded into its last axis."""

    def renamed(self, rename: Callable[[str], str]) -> "Key":
        """The same key, for other names in the file."""
        return replace(self, source=rename(self.source), times=self.times and rename(self.times))


def under(source: str, target: str, keys: Iterable[Key]) -> list[Key]:
    """The same keys below a prefix on each side."""
    return [
        replace(key.renamed(source.__add__), targets=[target + name for name in key.targets])
        for key in keys
    ]


def same_modules(modules: Mapping[str, str], ours: Sequence[str]) -> list[Key]:
    """Each of these modules that we have, from a stored one with the same parts and shapes."""
    return [
        Key(source + name.removeprefix(target), [name])
        for source, target in modules.items()
        for name in ours
        if name.startswith(f"{target}.")
    ]


def as_stored(keys: Iterable[Key], stored: Iterable[str], plain: Callable[[str], str]) -> list[Key]:
    """The keys for a file whose publisher's loader first renames each tensor with `plain`."""
    names = {plain(name): name for name in stored}
    return [key.renamed(lambda name: names.get(name, name)) for key in keys]


def dense(source: str, weight: str, bias: str | None = None) -> list[Key]:
    """A torch `Linear` as a `[d_in, d_out]` weight and its bias."""
    keys = [Key(f"{source}.weight", [weight], TRANSPOSE)]
    return keys if bias is None else [*keys, Key(f"{source}.bias", [bias])]


def into_heads(source: str, letter: str) -> list[Key]:
    """A torch `Linear` as the query, key or value projection."""
    return [
        Key(f"{source}.weight", [f"W_{letter}"], INTO_HEADS),
        Key(f"{source}.bias", [f"b_{letter}"], "(head d_head) -> head d_head"),
    ]


def out_of_heads(source: str) -> list[Key]:
    """A torch `Linear` as the output projection."""
    return [
        Key(f"{source}.weight", ["W_O"], "d_model (head d_head) -> head d_head d_model"),
        Key(f"{source}.bias", ["b_O"]),
    ]


TORCH_ATTENTION_KEYS = (
    Key(
        "in_proj_weight",
        ("W_Q", "W_K", "W_V"),
        "(qkv head d_head) d_model -> qkv head d_model d_head",
    ),
    Key("in_proj_bias", ("b_Q", "b_K", "b_V"), "(qkv head d_head) -> qkv head d_head"),
    *out_of_heads("out_proj"),
)
"""An `nn.MultiheadAttention`."""


def fused_heads(qkv: str, out: str) -> list[Key]:
    """Projections without biases that are stored with their head axis, the first three stacked."""
    axes = "qkv head d_head d_model -> qkv head d_model d_head"
    return [Key(qkv, ("W_Q", "W_K", "W_V"), axes), Key(out, ["W_O"])]


def check_names(keys: Sequence[Key], stored: Iterable[str]) -> None:
    """Fail, by name, on any tensor that is missing or left over."""
    wanted = {name for key in keys if key.targets for name in (key.source, key.times) if name}
    present = set(stored) - {key.source for key in keys if not key.targets}
    if wanted != present:
        raise CheckpointError(
            f"its tensors do not fit the architecture. Missing: {some(sorted(wanted - present))}. "
            f"Unexpected: {some(sorted(present - wanted))}"
        )


def revert(keys: Sequence[Key], ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our tensors as the publisher stores them."""
    stored = {}
    for key in (key for key in keys if key.targets):
        parts, sides = [ours[name] for name in key.targets], (key.axes or "... -> ...").split("->")
        joined = parts if len(parts) > 1 else parts[0]  # einops stacks a list
        stored[key.source] = rearrange(joined, "->".join(sides[::-1])).contiguous()
    return stored


def convert(
    keys: Sequence[Key], tensors: Mapping[str, Tensor], ours: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each stored tensor in turn, under our name and in the shape that `ours` has for it."""
    for key in keys:
        if not key.targets:
            continue
        stored, several = tensors[key.source], len(key.targets) > 1
        first = ours[key.targets[0]]
        wanted = first.expand(len(key.targets), *first.shape) if several else first
        try:
            part = stored[key.part]
            part = part if key.times is None else part.float() * tensors[key.times].float()
            sizes = parse_shape(wanted, key.axes.split("->")[1]) if key.axes else {}
            shaped = rearrange(part, key.axes, **sizes) if key.axes else part
        except (EinopsError, IndexError, RuntimeError):
            shaped = None
        if shaped is None or shaped.shape != wanted.shape:
            raise CheckpointError(
                f"{key.source} has shape {tuple(stored.shape)}, which does not fit its config"
            )
        yield from zip(key.targets, shaped if several else [shaped], strict=True)
