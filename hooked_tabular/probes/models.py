"""The kinds of probe. Each is given standardised features, and rows set aside to tune on."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import StandardScaler

from hooked_tabular.errors import InputError

Features = Float[np.ndarray, "row feature"]
Mask = Bool[np.ndarray, " row"]
Predictor = Callable[[Features], np.ndarray]


class Probe(ABC):
    classify: bool

    @abstractmethod
    def fit(self, x: Features, y: np.ndarray, tune: Mask, seed: int) -> Predictor: ...


@dataclass(frozen=True)
class Ridge(Probe):
    """Least squares in closed form, with the penalty that does best on the tuning rows.

    scikit-learn's is fast only with leave-one-out, which would leak within groups.
    """

    penalties: tuple[float, ...] = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 1e3)
    """The penalties to try, per training row."""
    classify = False
    """It predicts quantities."""

    def fit(self, x: Features, y: np.ndarray, tune: Mask, seed: int) -> Predictor:
        """A predictor fitted on all rows, with the penalty chosen on the rows of `tune`."""
        weights, intercept = self.solve(x, y, tune)
        return lambda features: features @ weights + intercept

    def solve(self, x: Features, y: np.ndarray, tune: Mask) -> tuple[np.ndarray, float]:
        weights, intercepts = _ridge_path(x[~tune], y[~tune], np.array(self.penalties))
        errors = np.square(x[tune] @ weights + intercepts - y[tune, None]).mean(axis=0)
        weights, intercepts = _ridge_path(x, y, np.array([self.penalties[errors.argmin()]]))
        return weights[:, 0], intercepts[0]


def _ridge_path(x: Features, y: np.ndarray, penalties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = x.mean(axis=0)
    x, centred, wide = x - mean, y - y.mean(), x.shape[1] > len(x)
    values, vectors = np.linalg.eigh(x @ x.T if wide else x.T @ x)
    along = vectors.T @ (centred if wide else x.T @ centred)
    solved = vectors @ (along[:, None] / (values.clip(min=0)[:, None] + len(x) * penalties))
    weights = x.T @ solved if wide else solved
    return weights, y.mean() - mean @ weights


@dataclass(frozen=True)
class Logistic(Probe):
    """Logistic regression, with the `C` that does best on the tuning rows."""

    strengths: tuple[float, ...] = (0.01, 1)
    """The values of `C` to try."""
    classify = True
    """It predicts classes."""

    def fit(self, x: Features, y: np.ndarray, tune: Mask, seed: int) -> Predictor:
        """A predictor fitted on all rows, with `C` chosen on the rows of `tune`."""
        model = LogisticRegression(solver="newton-cg", tol=1e-3, max_iter=500, warm_start=True)
        x, best = x.astype(np.float32), self.strengths[0]
        if set(y[~tune]) == set(y):
            scores = [
                model.set_params(C=c).fit(x[~tune], y[~tune]).score(x[tune], y[tune])
                for c in self.strengths
            ]
            best = self.strengths[int(np.argmax(scores))]
        return model.set_params(C=best).fit(x, y).predict


@dataclass(frozen=True)
class MLP(Probe):
    """`depth` hidden ReLU layers, trained until the score on a tenth of its rows stops rising.

    Args:
        width: The neurons of each hidden layer.
        classify: Whether the target holds classes.
        max_epochs: A probe that has not converged by then is an error.
    """

    depth: int = 1
    width: int = 64
    classify: bool = False
    max_epochs: int = 2000

    def __post_init__(self) -> None:
        if self.depth < 1:
            raise InputError("An MLP needs a hidden layer. For none, use Ridge() or Logistic().")

    def fit(self, x: Features, y: np.ndarray, tune: Mask, seed: int) -> Predictor:
        """A predictor. It sets aside rows of its own, and so ignores `tune`."""
        network = (MLPClassifier if self.classify else MLPRegressor)(
            hidden_layer_sizes=(self.width,) * self.depth,
            learning_rate_init=3e-3,
            batch_size=min(128, int(0.8 * len(x))),
            early_stopping=True,
            n_iter_no_change=20,
            max_iter=self.max_epochs,
            random_state=seed,
        )
        if not self.classify:
            network = TransformedTargetRegressor(network, transformer=StandardScaler())
        try:
            with warnings.catch_warnings(action="error", category=ConvergenceWarning):
                return network.fit(x.astype(np.float32), y).predict
        except ConvergenceWarning:
            raise InputError(
                f"{self} had not converged at its last epoch. Raise max_epochs."
            ) from None
