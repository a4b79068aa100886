"""bfloat16 beside float32: its speed, and how far it moves the bundled classifier's effects."""

from functools import partial

import torch
from measure import machine, measure, random_table
from stand_ins import full_size, shallow

from hooked_tabular import HookedTabularTransformer, ablations, effects
from hooked_tabular.studies.tables import sample_tables

DTYPES = torch.float32, torch.bfloat16

if __name__ == "__main__":
    print(machine())
    with full_size("tabpfn-v2", "classification") as whole:
        model = shallow(whole, 2)
    inputs = model.encode(random_table(1000, 500, 20))
    single, half = (measure(partial(model.to(dtype), inputs)).seconds for dtype in DTYPES)
    print(f"Two blocks of TabPFN v2: {single:.2f} s, and {half:.2f} s in bfloat16")

    load = partial(HookedTabularTransformer.from_pretrained, "mini-classifier", device="cpu")
    tables = sample_tables("classification", n_context=300, n_test=150)
    del tables["digits"]
    print("Largest error of a layer's effect, as a share of the clean score")
    for name, table in tables.items():
        donors = ablations.Resample([other for other in tables.values() if other is not table])
        exact, rough = (
            effects.causal_effects(load(dtype=dtype), table, donors, progress=False).mean("donor")
            for dtype in DTYPES
        )
        errors = abs(rough - exact).max() / abs(exact["clean"])
        print(f"{name:15}", *(f"{kind} {errors[kind].item():.3f}" for kind in ("te", "de", "ce")))
