"""Circuits: the few nodes and edges that carry a task, found on some tables and tested on others.

```python
circuit = circuits.find(model, *circuits.tasks.xor(seed=0), size=0.1)
circuits.faithfulness(circuit, model, *circuits.tasks.xor(seed=1))["faithfulness"]
```
"""

from hooked_tabular.circuits import tasks
from hooked_tabular.circuits.circuit import Circuit
from hooked_tabular.circuits.evaluation import curve, faithfulness
from hooked_tabular.circuits.finding import find, find_edges
from hooked_tabular.circuits.heads import head_scores

__all__ = ["Circuit", "curve", "faithfulness", "find", "find_edges", "head_scores", "tasks"]
