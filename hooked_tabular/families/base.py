"""What a model family supplies."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from hooked_tabular.components.block import Block
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.config import ModelConfig
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.scaling import Recipe
from hooked_tabular.families.keymap import Key
from hooked_tabular.hooks import HookedModule
from hooked_tabular.layout import Layout, Resid

Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Checkpoint:
    """A publisher's file, read but not yet understood."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    architecture: str | None = None


class Embed(HookedModule, ABC):
    """Turns inputs into the first stream."""

    @abstractmethod
    def group(self, columns: Sequence[Hashable]) -> tuple[tuple[Hashable, ...], ...]:
        """The columns that each feature token is made from."""

    @abstractmethod
    def forward(self, inputs: Inputs, layout: Layout) -> Resid: ...


class Family(ABC, Generic[Config]):
    """How to build one architecture from the shared components, and read its publisher's files."""

    config_class: type[Config]

    @abstractmethod
    def embed(self, cfg: Config) -> Embed: ...

    @abstractmethod
    def block(self, cfg: Config) -> Block: ...

    @abstractmethod
    def unembed(self, cfg: Config) -> Unembed: ...

    @abstractmethod
    def recipe(self, cfg: Config) -> Recipe:
        """The part of the publisher's preprocessing that the checkpoint needs."""

    @abstractmethod
    def recognises(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def read_config(self, checkpoint: Checkpoint) -> Config: ...

    @abstractmethod
    def keys(self, cfg: Config, checkpoint: Checkpoint) -> list[Key]:
        """Where each tensor of the publisher's file goes."""
