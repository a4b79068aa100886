"""Why this prediction? What each context row and each column does to a score.

Both functions take a list or dict of tables too, which adds a `table` dimension. Inside `attach`,
given the `Table` that the estimator was fitted on, they explain the estimator's own prediction.
"""

from hooked_tabular.influence.of_columns import columns
from hooked_tabular.influence.of_rows import rows

__all__ = ["columns", "rows"]
