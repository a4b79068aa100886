"""How the files here were made. It runs under release 0.1.0, in an empty folder."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from hooked_tabular import Table, activations
from hooked_tabular.lens import TunedLens
from hooked_tabular.training import loop

x = pd.DataFrame(np.sin(np.arange(36.0).reshape(12, 3) ** 2), columns=["a", "b", "c"])
y = (x["a"] > 0).map({True: "yes", False: "no"})
table = Table(x[:9], y[:9], x[9:], y[9:])

model = loop.initial_model(loop.mini_config("classification", 2, 8, 2), seed=0).eval()
model.save_pretrained("model")
lens = TunedLens.fit(model, n_tables=2, steps=20)
lens.save("lens.safetensors")
activations.collect(model, {"waves": table}, "hook_write", folder="activations")
outputs = {"model": model(table).tolist(), "lens": lens(model, table).tolist()}
Path("outputs.json").write_text(json.dumps(outputs | {"hash": model.weights_hash()}))
