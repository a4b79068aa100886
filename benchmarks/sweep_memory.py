"""Peak memory of Mitra's layer sweep at 1,000 + 500 rows and 94 columns, with four donors.

The sweep holds the same streams at any depth, so by default it runs four of the twelve layers.
It ablates the second.
"""

import argparse

from measure import machine, measure, random_table
from stand_ins import full_size, shallow

from hooked_tabular import ablations, effects

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    n_layers = parser.parse_args().layers
    with full_size("mitra", "classification") as whole:
        weights = sum(weight.nbytes for weight in whole.parameters()) / 1e9
        model = shallow(whole, n_layers)
    table, *donors = (random_table(1000, 500, 94, seed) for seed in range(5))
    ablation, layers = ablations.Resample(donors), [1]
    sweep = measure(lambda: effects.causal_effects(model, table, ablation, layers=layers), 0)
    print(machine())
    print(f"{sweep.gigabytes:.2f} GB in {sweep.seconds:.0f} s, beside {weights:.2f} GB of weights")
