"""From the ways that users name hook points to the points themselves."""

from collections.abc import Callable, Collection, Iterable

from hooked_tabular.errors import HookNameError, nearest

Name = str | tuple[str | int, ...]
"""A full name, or `(short name, layer[, sublayer][, stage])` like `("z", 5, "sample_attn")`."""
NamesFilter = Name | Iterable[Name] | Callable[[str], bool]


def resolve(name: Name, valid: Collection[str]) -> str:
    """The one full name that `name` stands for."""
    if isinstance(name, str) and name in valid:
        return name
    matches = _expand(name, valid) if _is_short(name) else []
    if len(matches) > 1:
        raise HookNameError(f"{name!r} is ambiguous: it could be any of {matches}.")
    if not matches:
        raise HookNameError(f"No hook is named {name!r}. Nearest: {nearest(name, valid)}.")
    return matches[0]


def select(names: NamesFilter, valid: Collection[str]) -> list[str]:
    """The full names that a name, a list of names or a predicate picks; never none."""
    if callable(names):
        picked = [name for name in valid if names(name)]
    elif isinstance(names, str) or (isinstance(names, tuple) and _is_short(names)):
        picked = [resolve(names, valid)]
    else:
        picked = [resolve(name, valid) for name in names]  # type: ignore[arg-type]
    if not picked:
        raise HookNameError(
            f"The filter {names!r} matches no hook. "
            f"Names look like {nearest('blocks.0.hook_resid_post', valid)}."
        )
    return list(dict.fromkeys(picked))


def _is_short(name: object) -> bool:
    return isinstance(name, tuple) and len(name) > 1 and hasattr(name[1], "__index__")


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
