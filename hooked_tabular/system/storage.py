"""Writing files so that a stop never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from hooked_tabular.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal, such as a full disk, into a message that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the place of `path` if no error is raised."""
    unfinished = path.parent / f".{uuid4().hex}{path.suffix}.part"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield unfinished
            with unfinished.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name without the content
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def check_own(path: Path, mark: bytes, kind: str) -> None:
    """Refuse to replace a file that does not begin as ours of this kind do."""
    with writing(path):
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(mark)) != mark:
                    raise InputError(f"{path} exists, and is not {kind}. Choose another.")


def remove_unfinished(folder: Path) -> None:
    """Free the space of what `replacing` left there when its process was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}*.part"):
        path.unlink(missing_ok=True)
