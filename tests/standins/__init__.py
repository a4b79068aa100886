"""Checkpoints in each publisher's layout, made by the publisher's code with random weights."""

from collections.abc import Callable
from dataclasses import dataclass

from hooked_tabular.upstream.tabpfn import TabPFNReference
from standins import tabpfn


@dataclass(frozen=True)
class StandIn:
    write: Callable
    """(folder, task) -> the path of a tiny checkpoint."""
    reference: type
    tasks: tuple = ("classification", "regression")


STAND_INS = {"tabpfn-v2": StandIn(tabpfn.write_tiny, TabPFNReference)}
