"""One interface to every publisher's module: our inputs in, our axis order out."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hooked_tabular.components.unembed import Output
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.core.layout import Resid
from hooked_tabular.data.inputs import Inputs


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

    @classmethod
    def release_for(cls, cfg: ModelConfig) -> str:
        """The version of the package that runs this model."""
        return version(cls.package)

    @classmethod
    def install_for(cls, cfg: ModelConfig) -> str:
        return cls.install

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

    def watch(self, block: nn.Module, keep: Callable[[Any], None]) -> RemovableHandle:
        """Pass the block's output to `keep` on each run."""
        return block.register_forward_hook(lambda module, args, output: keep(output))

    @torch.no_grad()
    def run(self, inputs: Inputs) -> tuple[Output, dict[str, Resid]]:
        """The head's outputs, and each block's output."""
        # Some modules write to their inputs.
        inputs = replace(inputs, x=inputs.x.float().clone(), y_context=inputs.y_context.clone())
        outputs: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name, block in self.blocks():

                def keep(output: Any, name: str = name) -> None:
                    outputs[name] = self.as_resid(name.split(".")[0], output, inputs).clone()

                hooks.enter_context(self.watch(block, keep))
            return self.forward(inputs), outputs


def import_alone(name: str) -> ModuleType:
    """Import a module without running the `__init__` of the packages above it.

    Those import whole frameworks, whose pins clash with ours. The empty packages that stand in for
    them are removed again, so a later plain import is unaffected.
    """
    parts, before = name.split("."), set(sys.modules)
    try:
        for depth in range(1, len(parts)):
            package = ".".join(parts[:depth])
            if package not in sys.modules:
                spec = find_spec(package)
                if spec is None:
                    raise ModuleNotFoundError(f"No module named {package!r}", name=package)
                sys.modules[package] = module_from_spec(spec)
        return import_module(name)
    finally:
        for added in set(sys.modules) - before:
            if added.split(".")[0] == parts[0]:
                del sys.modules[added]
