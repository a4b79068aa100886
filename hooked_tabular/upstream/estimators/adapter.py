"""What it takes to run inside one publisher's estimators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.config import Task
from hooked_tabular.errors import InputError
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.upstream.estimators.attached import AttachedModel

STEP = 1e-3
"""In a standardised target. scikit-learn has no gradients, so slopes are taken across it."""


class Adapter(ABC):
    """It relies on the package's private parts, so it takes only the release that it knows."""

    package: str
    release: str
    """The major and minor version."""
    blocked: tuple[str, ...]
    """The estimator's methods that would go round our model, or detach it."""
    device: torch.device

    def __init__(self, estimator: Any, task: Task) -> None:
        self.estimator, self.task = estimator, task
        installed = version(self.package)
        if installed.split(".")[:2] != self.release.split("."):
            self.refuse(f"{self.package} {installed}", f"Install {self.package} {self.release}.")

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """The weights that the estimator holds now, which may have been fine-tuned."""

    @abstractmethod
    def replacements(self, model: AttachedModel) -> dict[str, Any]:
        """Stand-ins for the estimator's attributes, which make it call `model.run_member`."""

    @property
    @abstractmethod
    def n_fitted(self) -> int:
        """The number of rows that the estimator was fitted on."""

    @abstractmethod
    def probabilities(
        self, logits: Float[Tensor, "member test_row class"]
    ) -> Float[Tensor, "test_row class"]:
        """`predict_proba` with gradients, given logits that are in the order of `classes_`."""

    @abstractmethod
    def mean_prediction(
        self, outputs: Sequence[Float[Tensor, "test_row output"]]
    ) -> Float[Tensor, " test_row"]:
        """A regressor's `predict` with gradients, given its members' outputs."""

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The user's columns; by position if the estimator kept no names."""
        names = getattr(self.estimator, "feature_names_in_", None)
        return tuple(range(self.estimator.n_features_in_) if names is None else names)

    def refuse(self, what: str, advice: str = "") -> NoReturn:
        name = type(self.estimator).__name__
        raise InputError(f"attach cannot follow a {name} with {what}. {advice}".strip())


def on_tensors(
    transform: Callable[[np.ndarray], np.ndarray] | None, before: int = 1, after: int = 1
) -> Callable[[Tensor], Tensor]:
    """A scikit-learn transform of one column as a function of any tensor, to float64 on the CPU.

    `before` and `after` are signs, for what goes in and what comes out.
    """
    return partial(_transformed, transform or np.asarray, before, after)


def _transformed(
    transform: Callable[[np.ndarray], np.ndarray], before: int, after: int, y: Tensor
) -> Tensor:
    def at(values: Tensor) -> Tensor:
        column = before * values.double().numpy().reshape(-1, 1)
        return after * torch.tensor(transform(column)).view_as(y)

    y = y.cpu()
    fixed = y.detach()
    if not y.requires_grad:
        return at(fixed)
    slope = (at(fixed + STEP) - at(fixed - STEP)) / (2 * STEP)
    return at(fixed) + slope * (y - fixed)
