"""Checkpoints in each publisher's layout, made by the publisher's code with random weights."""

from functools import partial

from hooked_tabular.config import TASKS
from standins import limix, mitra, tabfm, tabicl, tabpfn

# Each is (folder, task) -> the path of a tiny checkpoint.
STAND_INS = {
    "tabpfn-v2": tabpfn.write_tiny,
    "limix-2m": partial(limix.write, config=limix.small(24, 3, 3)),
    "limix-16m": partial(limix.write, config=limix.large(24, 3, 3)),
    "mitra": partial(mitra.write, sizes=mitra.TINY),
    "tabicl-v1": partial(tabicl.write, config=tabicl.TINY),
    "tabicl-v2": partial(tabicl.write, config=tabicl.TINY | tabicl.V2),
    "tabfm": partial(tabfm.write, config=tabfm.TINY),
}
FAMILIES_AND_TASKS = [
    (family, task)
    for family in STAND_INS
    for task in TASKS
    if (family, task) != ("tabicl-v1", "regression")  # never published
]
# The published sizes, but for TabFM, which keeps its depth at an eighth of its width.
FULL_SIZE = {
    "tabpfn-v2": lambda folder, task: tabpfn.write(folder / "tabpfn.ckpt", task, tabpfn.FULL),
    "limix-2m": partial(limix.write, config=limix.small()),
    "limix-16m": partial(limix.write, config=limix.large()),
    "mitra": partial(mitra.write, sizes=mitra.FULL),
    "tabicl-v1": partial(tabicl.write, config=tabicl.FULL),
    "tabicl-v2": partial(tabicl.write, config=tabicl.FULL_V2),
    "tabfm": partial(tabfm.write, config=tabfm.NARROW),
}
