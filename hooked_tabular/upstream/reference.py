"""One interface to every publisher's module: our inputs in, our axis order out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hooked_tabular.components.unembed import Output
from hooked_tabular.config import ModelConfig
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.layout import Resid


class Reference(ABC):
    """A checkpoint in its publisher's module, on the CPU in float32."""

    package: str
    """The distribution that holds the module."""
    install: str
    """The command that installs the version which we are tested against."""
    stages: dict[str, str]
    """For each of our stages, the path of the module's list of blocks."""

    def __init__(self, path: Path, cfg: ModelConfig) -> None:
        self.cfg = cfg
        self.module = self.load(path).eval()

    @abstractmethod
    def load(self, path: Path) -> nn.Module: ...

    @abstractmethod
    def forward(self, inputs: Inputs) -> Output:
        """All of the head's outputs."""

    def blocks(self) -> Iterator[tuple[str, nn.Module]]:
        """Each block, under our name for it."""
        for stage, path in self.stages.items():
            for i, block in enumerate(self.module.get_submodule(path).children()):
                yield f"{stage}.{i}", block

    @abstractmethod
    def as_resid(self, stage: str, output: Any, inputs: Inputs) -> Resid:
        """A block's output in our axis order."""

    @torch.no_grad()
    def run(self, inputs: Inputs) -> tuple[Output, dict[str, Resid]]:
        """The head's outputs, and each block's output."""
        # Some modules write to their inputs.
        inputs = replace(inputs, x=inputs.x.float().clone(), y_context=inputs.y_context.clone())
        outputs: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name, block in self.blocks():

                def keep(module: nn.Module, args: Any, output: Any, name: str = name) -> None:
                    outputs[name] = self.as_resid(name.split(".")[0], output, inputs).clone()

                hooks.enter_context(block.register_forward_hook(keep))
            return self.forward(inputs), outputs
