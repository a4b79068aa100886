"""Checkpoints in each publisher's layout, made by the publisher's code with random weights."""

from functools import partial

from hooked_tabular.core.config import TASKS
from standins import kumo, limix, mitra, tabdpt, tabfm, tabicl, tabpfn, tabpfn_v1

# Each is (folder, task) -> the path of a tiny checkpoint.
STAND_INS = {
    "tabpfn-v2": tabpfn.writer("2", tabpfn.TINY, 20),
    "tabpfn-v2.5": tabpfn.writer("2.5", tabpfn.TINY_2_5, 20),
    "tabpfn-v2.6": tabpfn.writer("2.6", tabpfn.TINY_2_5, 20),
    "tabpfn-v3": tabpfn.writer("3", tabpfn.TINY_3, 20),
    "tabpfn-v3.5": tabpfn.writer("3.5", tabpfn.TINY_3, 20),
    "limix-2m": partial(limix.write, config=limix.small(24, 3, 3)),
    "limix-16m": partial(limix.write, config=limix.large(24, 3, 3)),
    "mitra": partial(mitra.write, sizes=mitra.TINY),
    "tabicl-v1": partial(tabicl.write, config=tabicl.TINY),
    "tabicl-v2": partial(tabicl.write, config=tabicl.TINY | tabicl.V2),
    "tabfm": partial(tabfm.write, config=tabfm.TINY),
    "tabpfn-v1": partial(tabpfn_v1.write, config=tabpfn_v1.TINY),
    "tabdpt-1.3": partial(tabdpt.write, version="1.3", config=tabdpt.TINY),
    "kumo": partial(kumo.write, sizes=kumo.TINY),
}
FAMILIES_AND_TASKS = [
    (family, task)
    for family in STAND_INS
    for task in TASKS
    if task == "classification" or family not in ("tabicl-v1", "tabpfn-v1")  # never published
]
# Too like one of those to need every test. They have tests of their own.
OTHER_VERSIONS = [("mitra-v2", "regression")]
OTHER_VERSIONS += [(f"tabdpt-{version}", task) for version in ("1.1", "1.2") for task in TASKS]
OTHER_VERSIONS += [(f"kumo-{size}", task) for size in ("medium", "large") for task in TASKS]
# The published sizes, but for TabFM, which keeps its depth at an eighth of its width.
FULL_SIZE = {
    "tabpfn-v2": tabpfn.writer("2", tabpfn.FULL),
    "tabpfn-v2.5": tabpfn.writer("2.5", tabpfn.FULL_2_5),
    "tabpfn-v2.6": tabpfn.writer("2.6", tabpfn.FULL_2_5),
    "tabpfn-v3": tabpfn.writer("3", tabpfn.FULL_3),
    "tabpfn-v3.5": tabpfn.writer("3.5", tabpfn.FULL_3_5),
    "limix-2m": partial(limix.write, config=limix.small()),
    "limix-16m": partial(limix.write, config=limix.large()),
    "mitra": partial(mitra.write, sizes=mitra.FULL),
    "mitra-v2": partial(mitra.write, sizes=mitra.FULL | mitra.BINS),
    "tabicl-v1": partial(tabicl.write, config=tabicl.FULL),
    "tabicl-v2": partial(tabicl.write, config=tabicl.FULL_V2),
    "tabfm": partial(tabfm.write, config=tabfm.NARROW),
    "tabpfn-v1": partial(tabpfn_v1.write, config=tabpfn_v1.FULL),
    "tabdpt-1.1": partial(tabdpt.write, version="1.1", config=tabdpt.FULL_1_1),
    "tabdpt-1.2": partial(tabdpt.write, version="1.2", config=tabdpt.FULL),
    "tabdpt-1.3": partial(tabdpt.write, version="1.3", config=tabdpt.FULL),
    "kumo": partial(kumo.write, sizes="small"),
    "kumo-medium": partial(kumo.write, sizes="medium"),
    "kumo-large": partial(kumo.write, sizes="large"),
}
