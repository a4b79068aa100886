"""Progress bars, which appear only for work that turns out to be slow."""

from tqdm import tqdm

PROGRESS_DELAY = 2
"""Seconds of work before its bar appears."""


def progress_bar(total: int | None, what: str, show: bool) -> tqdm:
    return tqdm(total=total, desc=what, disable=not show, delay=PROGRESS_DELAY)
