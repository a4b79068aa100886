"""Tables from the synthetic prior, made when they are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.model.synthetic import draw
from hooked_tabular.sae.settings import check_counts


@dataclass(frozen=True, repr=False)
class PriorTables(Sequence[Inputs]):
    """A list of synthetic tables, encoded for the model, that holds none of them in memory.

    Each has 2 to `most_columns` columns. Another `seed` gives other tables, to hold out.

    Args:
        model: The model that they are encoded for.
        n_tables: How many there are.
        n_context: The context rows of each.
        n_test: The test rows of each.
    """

    model: HookedTabularTransformer
    n_tables: int = 200
    n_context: int = 100
    n_test: int = 100
    most_columns: int = 12
    seed: int = 0

    def __post_init__(self) -> None:
        check_counts(1, n_tables=self.n_tables, n_test=self.n_test)
        check_counts(2, n_context=self.n_context, most_columns=self.most_columns)
        check_counts(0, seed=self.seed)

    def __repr__(self) -> str:
        sizes = (f"{name}={value}" for name, value in vars(self).items() if name != "model")
        return f"PriorTables({', '.join(sizes)})"

    def __len__(self) -> int:
        return self.n_tables

    def __getitem__(self, index: Any) -> Any:
        number = range(self.n_tables)[index]
        if isinstance(number, range):
            return [self[one] for one in number]
        rng = np.random.default_rng([self.seed, number])
        return draw(self.model, rng, self.n_context, self.n_test, self.most_columns)
