from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same, gap, make_table, noise_like
from sklearn.linear_model import Ridge

from hooked_tabular import Table, probes
from hooked_tabular.errors import InputError

TABLE = make_table(n_test=300, n_classes=2)
SECRET = np.random.default_rng(5).normal(size=300)


def plant(values, strength=10):
    def hook(x, hook):
        direction = noise_like(x[0, 0, 0], 3)
        x[0, hook.layout.test_rows, -1] += (
            strength * torch.tensor(values).to(x)[:, None] * direction
        )

    return [("blocks.1.hook_resid_post", hook)]


def test_a_planted_direction_is_recovered_and_every_control_is_at_chance(model):
    with model.hooks(plant(SECRET)):
        result = probes.probe(model, TABLE, SECRET, transfer=True)
    assert (result["score"][:2] < 0.05).all()
    assert result["score"][2] > 0.98
    for control in ("shuffled", "untrained", "inputs", "answer", "both"):
        assert (result[control] < 0.05).all()
    assert_same(np.diag(result["transfer"]), result["score"], 1e-9)
    assert result["transfer"][2, 1] < 0.05
    assert_same(1 - result["mse"] / SECRET.var(), result["score"], 1e-9)


@pytest.mark.parametrize("kind", [None, probes.MLP(2, classify=True)])
def test_classes(tiny, kind):
    model, words = tiny(), np.array(["low", "mid", "top"])[np.digitize(SECRET, [-0.5, 0.5])]
    with model.hooks(plant(SECRET)):
        result = probes.probe(model, TABLE, words, kind, "blocks.1.hook_resid_post")
    assert result["score"] > 0.85
    assert abs(result["shuffled"] - 1 / 3) < 0.1


def test_an_mlp_reads_what_ridge_cannot(tiny):
    model = tiny()
    with model.hooks(plant(SECRET)):
        linear, deep = (
            probes.probe(model, TABLE, SECRET**2, kind, "blocks.1.hook_resid_post", n_folds=1)
            for kind in (probes.Ridge(), probes.MLP(2))
        )
    assert linear["score"] < 0.2 < 0.9 < deep["score"]
    with pytest.raises(InputError, match="had not converged"):
        probes.probe(model, TABLE, SECRET, probes.MLP(max_epochs=2))


def test_the_controls_explain_a_product(tiny):
    x = np.random.default_rng(0).normal(size=(1020, 3))
    product = x[:, 0] * x[:, 1]
    z = product + x[:, 2]
    table = Table(x[:20], z[:20], x[20:], z[20:])
    model = tiny(task="regression")
    model.cfg.column_transform = None  # the controls read the columns as the network has them
    result = probes.probe(model, table, {"ab": product[20:], "c": x[20:, 2]})
    assert_same(result["answer"], [0.5, 0.5], 0.06)
    assert_same(result["both"], [1, 1], 1e-3)
    assert_same(result["inputs"], [0, 1], 0.03)


def test_a_target_that_is_constant_within_tables_is_split_by_table(tiny):
    """Each table leaves a fingerprint in its activations, which says nothing about a new table."""
    model, tables = tiny(), [make_table(n_test=20, seed=seed) for seed in range(12)]
    arbitrary = SECRET[:12].repeat(20)

    def fingerprint(x, hook):
        hook.ctx["seen"] = hook.ctx.get("seen", 0) + 1
        return x + 10 * noise_like(x[0, 0, 0], hook.ctx["seen"])

    with model.hooks([("blocks.1.hook_resid_post", fingerprint)]):
        run = partial(probes.probe, model, tables, sites="blocks.1.hook_resid_post")
        nearly = arbitrary + 1e-3 * SECRET[:240]
        safe, also_safe, by_row = run(arbitrary), run(nearly), run(nearly, groups=range(240))
    assert max(safe["score"], also_safe["score"]) < 0.3 < 0.95 < by_row["score"]
    with pytest.raises(InputError, match="would leak"):
        probes.probe(model, tables, arbitrary, groups=np.arange(240) % 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": "context", "target": TABLE.y_context}, "would leak.*follows from the label"),
        ({"rows": None}, "would leak"),
        ({"target": SECRET[:10]}, "each of the 300 test rows"),
        ({"target": np.ones(300)}, "needs 5 rows or groups"),
        ({"target": ["a", "b"] * 150, "kind": probes.Ridge()}, "cannot fit"),
        ({"groups": np.arange(300) % 2}, "needs 5 rows or groups"),
        ({"tables": Table(TABLE.X_context, TABLE.y_context, TABLE.X_test)}, "y_test"),
        (
            {
                "tables": [TABLE, make_table(n_columns=9)],
                "target": np.arange(305.0),
                "tokens": None,
            },
            "numbers of tokens",
        ),
    ],
)
def test_bad_set_ups_are_refused(tiny, arguments, message):
    with pytest.raises(InputError, match=message):
        probes.probe(tiny(), **{"tables": TABLE, "target": SECRET} | arguments)


@pytest.mark.parametrize("n_features", [5, 80])
def test_ridge_is_scikit_learns(n_features):
    x, y = np.random.default_rng(0).normal(size=(40, n_features)), SECRET[:40] + 3
    predict = probes.Ridge(penalties=(0.1,)).fit(x, y, np.arange(40) < 10, 0)
    assert_same(predict(x + 1), Ridge(alpha=4).fit(x, y).predict(x + 1), 1e-9)


def test_directions():
    code, noise = (
        torch.tensor([2.0, 1, 0, 0]),
        noise_like(torch.empty(300, 4)) * torch.tensor([3, 0.01, 1, 1]),
    )
    vectors = torch.tensor(SECRET).float()[:, None] * code + noise
    weights, pattern = probes.directions(vectors, SECRET)
    assert_same(weights, [0, 1, 0, 0], 0.02)  # it reads where there is no noise
    assert_same(pattern, code, 0.4)


def test_the_untrained_network_shares_nothing_but_its_shape(model, table):
    before, other = model.weights_hash(), probes.untrained(model)
    assert gap(other(table), model(table)) > 0.01
    assert model.weights_hash() == before != other.weights_hash()
    assert other.weights_hash() == probes.untrained(model).weights_hash()
