"""The sweep engine, which runs many variants of one run, and the way to many tables.

```python
sweep = sweeps.Sweep(model, table)
variants = [{f"blocks.{i}.hook_write": sweeps.Edit(torch.tensor(0))} for i in range(6)]
drops = sweep.base_scores - sweep.scores(variants)  # [variant, test_row]
```
"""

from hooked_tabular.core.run import Edit
from hooked_tabular.core.selection import Where
from hooked_tabular.sweeps.engine import Sweep
from hooked_tabular.sweeps.gradients import Slope
from hooked_tabular.sweeps.paths import Path
from hooked_tabular.sweeps.tables import over_tables

__all__ = ["Edit", "Path", "Slope", "Sweep", "Where", "over_tables"]
