"""One module per architecture, and the register of them, which other packages can add to."""

from importlib.metadata import entry_points
from typing import Any, TypeVar

from hooked_tabular.core.config import ModelConfig
from hooked_tabular.errors import InputError, MissingPackageError
from hooked_tabular.families.custom import CustomFamily
from hooked_tabular.families.kumo import Kumo
from hooked_tabular.families.limix import LimiX
from hooked_tabular.families.mitra import Mitra
from hooked_tabular.families.nanotabpfn import NanoTabPFN
from hooked_tabular.families.shared.base import Family
from hooked_tabular.families.tabdpt import TabDPT
from hooked_tabular.families.tabfm import TabFM
from hooked_tabular.families.tabicl import TabICL
from hooked_tabular.families.tabpfn_v1 import TabPFNv1
from hooked_tabular.families.tabpfn_v2 import TabPFNv2
from hooked_tabular.families.tabpfn_v2_5 import TabPFNv25
from hooked_tabular.families.tabpfn_v3 import TabPFNv3

ENTRY_POINTS = "hooked_tabular.families"

FamilyClass = TypeVar("FamilyClass", bound=type[Family[Any]])

_registered: dict[str, Family[Any]] = {}


def register(family: FamilyClass) -> FamilyClass:
    """Make a `Family` subclass known under its config's `family` name. It works as a decorator.

    Defining the same class again, as rerunning a notebook's cell does, replaces it.
    """
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise InputError(f"register takes a subclass of Family, not {family!r}.")
    config_class = getattr(family, "config_class", None)
    if config_class is None or not isinstance(name := getattr(config_class, "family", None), str):
        raise InputError(
            f'{family.__name__} needs a config_class, and that needs a name: family = "my-family".'
        )
    if name in _registered and _path(type(_registered[name])) != _path(family):
        raise InputError(
            f"The family {name!r} is already {_path(type(_registered[name]))}. Give "
            f"{family.__name__} a config class of its own, with another name as its `family`."
        )
    # Also on the class: one defined in a script or notebook is sent whole to a Dask worker.
    _registered[name] = config_class._registered_family = family()
    return family


def find(name: str) -> Family[Any]:
    """The family of this name. An installed package is imported only when its family is needed."""
    if name not in _registered:
        for entry in entry_points(group=ENTRY_POINTS, name=name):
            try:
                family = entry.load()
            except (ImportError, AttributeError) as error:
                raise MissingPackageError(
                    f"The family {name!r} is installed as {entry.value}, which cannot be "
                    f"imported: {error}"
                ) from error
            if (own := register(family).config_class.family) != name:
                raise InputError(f"The entry point {name!r} must have its family's name, {own!r}.")
    if name not in _registered:
        raise InputError(
            f"No family is named {name!r}. Install the package that has it, or import the module "
            f"that registers it. The known families are {', '.join(names())}."
        )
    return _registered[name]


def family_of(cfg: ModelConfig) -> Family[Any]:
    """The family that builds this config."""
    if not isinstance(cfg, ModelConfig) or not hasattr(cfg, "family"):
        raise InputError(
            f"Expected a family's config, such as a CustomConfig, not {cfg!r}. "
            "A name or a path goes to HookedTabularTransformer.from_pretrained."
        )
    return vars(type(cfg)).get("_registered_family") or find(cfg.family)


def names() -> list[str]:
    """Every family: those that are registered, then those of installed packages."""
    return list(dict.fromkeys([*_registered, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def _path(family: type) -> str:
    return f"{family.__module__}.{family.__qualname__}"


register(TabPFNv2)
register(TabPFNv25)
register(TabPFNv3)
register(LimiX)
register(Mitra)
register(TabICL)
register(TabFM)
register(TabPFNv1)
register(TabDPT)
register(Kumo)
register(NanoTabPFN)
register(CustomFamily)
