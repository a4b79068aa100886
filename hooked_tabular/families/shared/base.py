"""What a model family supplies."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

from torch import Tensor

from hooked_tabular.components.block import Block
from hooked_tabular.components.unembed import Unembed
from hooked_tabular.core.config import ModelConfig, Task
from hooked_tabular.core.hooks import HookedModule
from hooked_tabular.core.layout import WHOLE, Crop, Layout, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.data import scaling
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.scaling import Recipe
from hooked_tabular.families.shared.keymap import Key

Config = TypeVar("Config", bound=ModelConfig)
Groups = tuple[tuple[Hashable, ...], ...]


@dataclass(frozen=True)
class Checkpoint:
    """A publisher's file, read but not yet understood.

    Attributes:
        config: The settings that the file holds.
        tensors: Its tensors, under the publisher's names.
        architecture: The architecture's name, in files that give one.
    """

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    architecture: str | None = None
    inference_config: Mapping[str, Any] = field(default_factory=dict)
    """The settings for the publisher's estimator, in files that carry them."""


class Embed(HookedModule, ABC):
    """Everything between the inputs and the first stage, and between one stage and the next."""

    max_columns: int | None = None
    """The most columns that it takes, if there is such a limit."""

    @abstractmethod
    def group(self, inputs: Inputs) -> Groups:
        """The columns that each feature token is made from."""

    @abstractmethod
    def forward(self, inputs: Inputs, run: Run) -> Resid:
        """The stream that enters the first stage."""

    def layout(self, stage: str, cells: Layout) -> Layout:
        """A stage's layout, given that of the feature tokens followed by a label token."""
        return replace(cells, stage=stage)

    def needs(self, layout: Layout) -> Crop:
        """The part of the previous stage's output that `bridge` reads for this stage."""
        return WHOLE

    def n_passing(self, stage: str) -> int:
        """How many leading tokens of the stream pass this stage by. Its layout leaves them out."""
        return 0

    def bridge(self, x: Resid, inputs: Inputs, run: Run) -> Resid:
        """The stream that enters a later stage, from the output of the one before."""
        raise NotImplementedError


class Family(ABC, Generic[Config]):
    """How to build one architecture from the shared components."""

    config_class: type[Config]
    """A dataclass, whose class attribute `family` is this family's name."""

    @abstractmethod
    def embed(self, cfg: Config) -> Embed:
        """What turns the inputs into the first stream."""

    def front_stages(self, cfg: Config) -> dict[str, list[Block]]:
        """The stacks that come before `blocks`, in order."""
        return {}

    @abstractmethod
    def block(self, cfg: Config, layer: int) -> Block:
        """The block at this place in `blocks`."""

    @abstractmethod
    def unembed(self, cfg: Config) -> Unembed:
        """The head."""

    def recipe(self, cfg: Config) -> Recipe:
        """What is done to a table's cells and target before the network sees them.

        By default gaps are filled with the mean, and cells are standardised and clipped at 100.
        """
        clip = partial(scaling.clip, limit=100.0)
        return Recipe((scaling.impute_mean, scaling.standardise, clip), scaling.standardise)


class Reader(ABC, Generic[Config]):
    """How to read a publisher's files. `from_pretrained` asks each family that is also a reader."""

    @abstractmethod
    def recognises(self, checkpoint: Checkpoint) -> bool:
        """Whether the file is one of this family's."""

    @abstractmethod
    def read_config(self, checkpoint: Checkpoint, task: Task | None) -> Config:
        """`task` matters only where the file does not settle it."""

    @abstractmethod
    def keys(self, cfg: Config, stored: Sequence[str], ours: Sequence[str]) -> list[Key]:
        """Where each tensor of the publisher's file goes, given its tensors' names and ours."""
