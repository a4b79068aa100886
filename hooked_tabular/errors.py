"""The errors that the package raises on purpose. Each message names its cause."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

__all__ = [
    "CheckError",
    "CheckpointError",
    "ColumnsWarning",
    "DroppedColumnsWarning",
    "HookError",
    "HookNameError",
    "HookedTabularError",
    "InputError",
    "LeftOutWarning",
    "MissingPackageError",
    "StaleCacheError",
    "TooLargeError",
]

_subjects: ContextVar[str] = ContextVar("subjects", default="")


class HookedTabularError(Exception):
    """Base of every error below; the command line prints these without a traceback."""


class InputError(HookedTabularError, ValueError):
    """A table, file or argument that cannot be used."""


class CheckpointError(HookedTabularError, ValueError):
    """A model that cannot be found, downloaded or read."""


class HookError(HookedTabularError, ValueError):
    """A hook that cannot be attached, or that returned something unusable."""


class HookNameError(HookError, KeyError):
    """A name that the model or the cache does not have."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class MissingPackageError(HookedTabularError, ImportError):
    """An optional package is needed. The message has the command that installs it."""

    @classmethod
    def for_extra(cls, purpose: str, requirement: str) -> "MissingPackageError":
        return cls(f'{purpose} need a further package. Run: pip install "{requirement}"')


class CheckError(HookedTabularError, AssertionError):
    """A model that failed `custom.check`. The message is the whole report."""


class StaleCacheError(HookedTabularError, RuntimeError):
    """A replay was asked of weights that have changed since the run."""


class TooLargeError(HookedTabularError, MemoryError):
    """A request that passes a limit or would not fit in memory, refused before it allocates."""


class ColumnsWarning(UserWarning):
    """A column may not be meant as it is used: it looks like an id or a copy of the target, say."""


class DroppedColumnsWarning(ColumnsWarning):
    """Columns were left out: empty or constant in the context rows, or ids or free text."""


class LeftOutWarning(UserWarning):
    """A study could not use a table, and goes on without it."""


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Start any error about the input, or warning about columns, with what it was about."""
    outer = _subjects.set(f"{_subjects.get()}{subject}: ")
    try:
        yield
    except (InputError, TooLargeError) as error:
        raise type(error)(f"{subject}: {error}") from None
    finally:
        _subjects.reset(outer)


def warn_named(message: str, category: type[ColumnsWarning], stacklevel: int) -> None:
    """`warnings.warn`, after the subjects that `naming` has set."""
    warnings.warn(_subjects.get() + message, category, stacklevel=stacklevel + 1)


def nearest(name: object, valid: Iterable[object]) -> str:
    """The few valid names most like `name`, ready for a message."""
    return ", ".join(map(repr, get_close_matches(str(name), map(str, valid), n=3, cutoff=0)))


def check_choice(argument: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value that is not among an argument's choices."""
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{argument} must be one of {choices}, not {value!r}.")


def some(values: Iterable[object], limit: int = 8) -> str:
    """The first few values, ready for a message."""
    shown = [repr(value.item() if hasattr(value, "item") else value) for value in values]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return (", ".join(shown[:limit]) or "none") + more
