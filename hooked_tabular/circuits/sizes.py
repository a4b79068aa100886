"""Checks on counts and sizes."""

from numbers import Integral, Real

from hooked_tabular.errors import InputError


def check_count(argument: str, count: object, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise InputError(f"{argument} must be a whole number, at least {least}, not {count!r}.")


def count_of(size: float, total: int, parts: str) -> int:
    """An integer is a count, and a float is a share. A share above 0 keeps at least one."""
    if isinstance(size, Real) and not isinstance(size, bool):
        if isinstance(size, Integral) and 0 <= size <= total:
            return int(size)
        if 0 <= size <= 1 and not isinstance(size, Integral):
            return max(round(size * total), int(size > 0))
    raise InputError(
        f"size must be a share of the {parts} from 0.0 to 1.0, or a count from 0 to {total}; "
        f"not {size!r}."
    )
