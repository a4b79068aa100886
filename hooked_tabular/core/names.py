"""The one grammar of names, which hooks, caches and analyses share.

A full name is "blocks.3.sample_attn.hook_z". A site is a name without its layer, and stands for
every layer: "sample_attn.hook_z" in `blocks`, or "row_blocks.mlp.hook_out" in another stage. A
short name is `(word, layer[, sublayer][, stage])`, like `("z", 3, "sample_attn")`.
"""

from collections.abc import Callable, Collection, Iterable

from hooked_tabular.errors import HookNameError, InputError, nearest, some

Name = str | tuple[str | int, ...]
NamesFilter = Name | Iterable[Name] | Callable[[str], bool]


def layer_of(name: str) -> int | None:
    """None for a point outside the blocks."""
    index = name.split(".")[1]
    return int(index) if index.isdigit() else None


def check_layer(layer: int, n_layers: int, stage: str) -> int:
    """A block's number, which may count from the end, as a non-negative one."""
    if layer not in range(-n_layers, n_layers):
        raise InputError(f"There is no layer {layer!r}: the {stage} are 0 to {n_layers - 1}.")
    return int(layer) % n_layers


def site_of(name: str) -> str:
    if layer_of(name) is None:
        return name
    stage, _, within = name.split(".", 2)
    return within if stage == "blocks" else f"{stage}.{within}"


def is_one(names: object) -> bool:
    """Whether this is one name or site, and not a list of them or a predicate."""
    is_short = isinstance(names, tuple) and len(names) > 1 and hasattr(names[1], "__index__")
    return is_short or isinstance(names, str)


def resolve(name: Name, valid: Collection[str]) -> str:
    """The one full name that `name` stands for."""
    matches = _matches(name, valid)
    if len(matches) > 1:
        raise HookNameError(f"{name!r} is ambiguous: it could be any of {some(matches)}.")
    return matches[0]


def select(names: NamesFilter, valid: Collection[str]) -> list[str]:
    """The full names that a name, a site, a list of those or a predicate picks; never none."""
    picked = dict.fromkeys(name for group in by_site(names, valid).values() for name in group)
    return [name for name in valid if name in picked] if callable(names) else list(picked)


def by_site(names: NamesFilter, valid: Collection[str]) -> dict[str, list[str]]:
    """What `select` picks, under each item of a list, or under each site for a predicate."""
    groups: dict[str, list[str]] = {}
    if callable(names):
        for name in filter(names, valid):
            groups.setdefault(site_of(name), []).append(name)
    elif isinstance(names, Iterable):
        for item in [names] if is_one(names) else names:
            if isinstance(item, str):
                groups[item] = _matches(item, valid)
            else:
                name = resolve(item, valid)  # type: ignore[arg-type]
                groups[name] = [name]
    if not groups:
        raise HookNameError(
            f"The filter {names!r} matches no hook. "
            f"Names look like {nearest('blocks.0.hook_resid_post', valid)}."
        )
    return groups


def _matches(name: Name, valid: Collection[str]) -> list[str]:
    matches = []
    if isinstance(name, str):
        if name in valid:
            return [name]
        matches = [full for full in valid if site_of(full) == name.removeprefix("blocks.")]
    elif is_one(name):
        matches = _expand(name, valid)
    if not matches:
        known = dict.fromkeys([*valid, *map(site_of, valid)])
        raise HookNameError(f"No hook is named {name!r}. Nearest: {nearest(name, known)}.")
    return matches


def _expand(name: Name, valid: Collection[str]) -> list[str]:
    short, layer, *within = tuple(name)
    paths = [path for path in (full.split(".") for full in valid) if path[1].isdigit()]
    stage = next((path[0] for path in paths if path[0] in within), "blocks")
    paths = [path for path in paths if path[0] == stage]
    index = int(layer) if int(layer) >= 0 else int(layer) + len({path[1] for path in paths})
    return [
        ".".join(path)
        for path in paths
        if path[1] == str(index)
        and path[-1] in (short, f"hook_{short}")
        and all(part in path for part in within)
    ]
