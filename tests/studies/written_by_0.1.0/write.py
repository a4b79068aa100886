"""How the folders here were made. It runs under release 0.1.0, in this folder.

The figures and pages were then deleted, to keep it small.
"""

import numpy as np
import pandas as pd

from hooked_tabular import Table
from hooked_tabular.studies import layer_dynamics, self_repair

MODEL = "../../system/stored_by_0.1.0/model"
tables = {}
for name, power in (("squares", 2), ("cubes", 3)):
    x = pd.DataFrame(np.sin(np.arange(60.0).reshape(20, 3) ** power).round(3), columns=list("abc"))
    y = x["a"] > 0
    tables[name] = Table(x[:12], y[:12], x[12:], y[12:])

if __name__ == "__main__":
    self_repair.run(MODEL, tables, "self-repair")
    layer_dynamics.run(MODEL, tables, "layer-dynamics", layer_dynamics.Settings(0, 2, 2))
