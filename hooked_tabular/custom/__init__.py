"""Your own model: the converters, the check, and the parts that a family is built from."""

from hooked_tabular.components.attention import FeatureAttention, SampleAttention
from hooked_tabular.components.block import Block
from hooked_tabular.components.head_maps import HeadMap, Rotary
from hooked_tabular.components.mlp import MLP
from hooked_tabular.components.norm import NormStyle
from hooked_tabular.components.readouts import BarDistribution, MeanOutput
from hooked_tabular.components.sublayer import Style, Sublayer
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.custom.checking import Report, check
from hooked_tabular.custom.converters import convert, port
from hooked_tabular.data import scaling
from hooked_tabular.data.scaling import Recipe
from hooked_tabular.families import register
from hooked_tabular.families.custom import CustomConfig, CustomFamily
from hooked_tabular.families.shared.base import Checkpoint, Embed, Family, Reader
from hooked_tabular.families.shared.grid import GridEmbed
from hooked_tabular.families.shared.keymap import Key

__all__ = [
    "MLP",
    "BarDistribution",
    "Block",
    "Checkpoint",
    "CustomConfig",
    "CustomFamily",
    "Embed",
    "Family",
    "FeatureAttention",
    "GridEmbed",
    "HeadMap",
    "Key",
    "MeanOutput",
    "ModelConfig",
    "NormStyle",
    "Reader",
    "Recipe",
    "Report",
    "Rotary",
    "SampleAttention",
    "Style",
    "Sublayer",
    "Unembed",
    "check",
    "convert",
    "port",
    "register",
    "scaling",
]
