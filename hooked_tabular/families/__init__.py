"""One module per architecture, and the list of them."""

from typing import Any

from hooked_tabular.families.base import Family
from hooked_tabular.families.tabpfn_v2 import TabPFNv2

FAMILIES: dict[str, Family[Any]] = {family.config_class.family: family for family in (TabPFNv2(),)}
