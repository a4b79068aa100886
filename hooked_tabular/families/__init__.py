"""One module per architecture, and the list of them."""

from typing import Any

from hooked_tabular.families.limix import LimiX
from hooked_tabular.families.mitra import Mitra
from hooked_tabular.families.shared.base import Family
from hooked_tabular.families.tabfm import TabFM
from hooked_tabular.families.tabicl import TabICL
from hooked_tabular.families.tabpfn_v2 import TabPFNv2, TabPFNv2Config
from hooked_tabular.families.tabpfn_v2_5 import TabPFNv25
from hooked_tabular.families.tabpfn_v3 import TabPFNv3

_ALL: tuple[Family[Any], ...] = (
    TabPFNv2(),
    TabPFNv25(),
    TabPFNv3(),
    LimiX(),
    Mitra(),
    TabICL(),
    TabFM(),
)
FAMILIES = {family.config_class.family: family for family in _ALL}
BundledConfig = TabPFNv2Config
"""The architecture of the models that ship in the package."""
