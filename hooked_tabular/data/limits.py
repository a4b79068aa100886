"""The largest tables and files that are accepted."""

import torch

from hooked_tabular.errors import TooLargeError
from hooked_tabular.system import memory

MOST_ROWS = 1_000_000
MOST_COLUMNS = 10_000
MOST_BYTES = 4 * 10**9


def check_size(what: str, n_rows: int = 0, n_columns: int = 0, n_bytes: int = 0) -> None:
    sizes = {
        "bytes": (n_bytes, MOST_BYTES),
        "columns": (n_columns, MOST_COLUMNS),
        "rows": (n_rows, MOST_ROWS),
    }
    for unit, (size, limit) in sizes.items():
        if size > limit:
            raise TooLargeError(f"{what} has {size:,} {unit}, and the limit is {limit:,}.")


def require_memory(n_bytes: int, what: str) -> None:
    memory.require(n_bytes, torch.device("cpu"), what, "Take a sample of its rows.")
