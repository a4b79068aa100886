"""The public engine, and overlapping runs, against plain serial hooks."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
from helpers import CLEARLY, assert_same, gap, make_table, noise_like, on_cores
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import Plain

from hooked_tabular import HookedTabularTransformer, Ids, Positions, metrics
from hooked_tabular.components import kernels
from hooked_tabular.errors import InputError
from hooked_tabular.sweeps import Edit, Path, Sweep, Where

KINDS = ["tabpfn-v2", "tabpfn-v2.5", "tabpfn-v3.5", "limix-2m", "mitra", "tabicl-v2"]
ROWS = [None, "test", "test", "context", slice(-2, None), Ids([9, 2]), Positions([-1, 3])]
ZERO = Edit(torch.tensor(0))


@pytest.fixture(scope="module")
def loaded(tiny_path):
    """In float64, so that any difference is a mistake and not rounding."""

    @cache
    def load(family):
        path = tiny_path(family)
        return HookedTabularTransformer.from_pretrained(
            path, "classification", "cpu", torch.float64
        )

    return load


def mask_for(data, point, layout):
    """A selection that fits the point, and its mask as plain indexing gives it."""
    choices = {"row": ROWS, "token": [None, 0, -1], "head": [None, 1, [0, 1]], "d_mlp": [None, 3]}
    chosen = {a: data.draw(st.sampled_from(choices[a])) for a in choices if a in point.axes}
    mask = torch.ones(point.shape(layout), dtype=torch.bool)
    for axis, choice in chosen.items():
        if isinstance(choice, str):
            choice = getattr(layout, f"{choice}_rows")
        elif isinstance(choice, Ids):
            choice = [layout.n_thinking + i for i in choice.ids]
        kept = torch.zeros(mask.shape[point.axes.index(axis)], dtype=torch.bool)
        kept[slice(None) if choice is None else getattr(choice, "places", choice)] = True
        mask = (mask.movedim(point.axes.index(axis), -1) & kept).movedim(-1, point.axes.index(axis))
    return Where(*map(chosen.get, choices)), mask


def draw_sweep(data, model, seed):
    """A function that runs a random sweep, and what it must give."""
    inputs = model.encode(make_table(8, 3, seed=seed))
    points, layouts = model.hook_dict, model.layouts(inputs)
    inside = [name for name in points if name.startswith(("blocks", "unembed"))]
    likely = [name for name in inside if name.endswith(("hook_z", "hook_out", "hook_write"))]
    anywhere = st.one_of(*map(st.sampled_from, (likely, inside, list(points))))
    hooks = []
    if data.draw(st.integers(0, 3)) == 0:
        hooks.append((data.draw(anywhere), lambda x, hook: 0.9 * x))
    plain = Plain(model, inputs, hooks)

    variants, references = [], []
    for _ in range(data.draw(st.integers(1, 3))):
        names = data.draw(st.lists(anywhere, min_size=1, max_size=data.draw(st.integers(1, 2))))
        how = data.draw(st.sampled_from(["whole", "part", "part", "blend"]))
        for i in range(data.draw(st.integers(1, 3))):  # like variants, which share a batch
            variants.append({})
            references.append({})
            for name in names:
                value = plain.base[name] + 0.3 * noise_like(plain.base[name], i).abs()
                where, mask = mask_for(data, points[name], layouts[points[name].stage])
                masks = {"whole": [None] * 2, "part": [where, mask], "blend": [0.3 * mask] * 2}
                variants[-1][name] = Edit(value, masks[how][0])
                references[-1][name] = value, masks[how][1]

    outputs = [n for n in inside if n.startswith("blocks") and n.endswith("hook_out")]
    holds = {
        None: [],
        "sublayers": outputs,
        "layers": [name for name in inside if name.endswith("hook_write")],
        "mlp.hook_out": [name for name in outputs if ".mlp." in name],
    }
    paths, expected = [], []
    for _ in range(data.draw(st.sampled_from([1, 1, 2]))):
        hold = data.draw(st.sampled_from([None, *holds]))
        kind = data.draw(
            st.sampled_from(
                ["direct", "received", "indirect"] if hold else ["direct"] * 3 + ["received"]
            )
        )
        wheres, masks = {}, {}
        if kind == "received":
            name = data.draw(st.sampled_from(inside))
            wheres[name], masks[name] = mask_for(data, points[name], layouts["blocks"])
        paths.append(Path(hold, wheres, kind == "indirect"))
        along = partial(plain.along, held=holds[hold], receivers=masks, indirect=kind == "indirect")
        expected.append(torch.cat([along(edits) for edits in references]))

    def run():
        return Sweep(model, inputs, path=paths, fwd_hooks=hooks).measure(
            iter(variants), torch.clone
        )

    return run, torch.stack(expected)


@settings(max_examples=25)
@given(data=st.data(), tile=st.sampled_from([400, 4000, 2**19]), cores=st.sampled_from([1, 3]))
@pytest.mark.parametrize("family", KINDS)
def test_any_sweep_equals_plain_hooks(loaded, family, monkeypatch, data, tile, cores):
    run, expected = draw_sweep(data, loaded(family), seed=0)
    with monkeypatch.context() as patch, on_cores(cores):
        patch.setattr(kernels, "CPU_TILE", tile)
        assert_same(run(), expected, 1e-9)


def draw_nested(data, model, seed):
    """A run whose hook starts a cached run on a table of another size, and patches from it."""
    inputs, donor = (model.encode(make_table(n, 3, seed=seed)) for n in (8, 11))
    name = data.draw(
        st.sampled_from(
            [n for n in model.hook_dict if n.endswith("mlp.hook_out") and n.startswith("blocks")]
        )
    )
    where, mask = mask_for(data, model.hook_dict[name], model.layouts(inputs)["blocks"])
    names_filter = data.draw(st.sampled_from([None, "hook_resid_post"]))
    mean = Plain(model, donor).base[name].mean(dim=(1, 2))
    output, seen = Plain(model, inputs).run({name: (mean, mask)})

    def from_the_donor(x, hook):
        inner = model.run_with_cache(donor, name)[1][name].mean(dim=(1, 2))
        return torch.where(where.mask(hook, hook.layout), inner, x)

    def run():
        logits, cache = model.run_with_cache(
            inputs, names_filter, fwd_hooks=[(name, from_the_donor)]
        )
        return torch.cat([logits.flatten(), cache["resid_post", -1].flatten()])

    return run, torch.cat([output.flatten(), seen["blocks.2.hook_resid_post"].flatten()])


@settings(max_examples=12)
@given(data=st.data(), family=st.sampled_from(KINDS), n_threads=st.integers(2, 4))
def test_threads_and_nested_runs_on_one_model_equal_plain_hooks(loaded, data, family, n_threads):
    model = loaded(family)
    makers = [draw_sweep, draw_nested, data.draw(st.sampled_from([draw_sweep, draw_nested]))]
    jobs = [make(data, model, seed) for seed, make in enumerate(makers)] * 2
    with on_cores(3), ThreadPoolExecutor(n_threads) as pool:
        results = list(pool.map(lambda job: job[0](), jobs))
    for result, (_, expected) in zip(results, jobs, strict=True):
        assert_same(result, expected, 1e-9)
    assert not model.hooked


def test_scores_are_the_metric_of_each_variant_in_the_order_given(tiny, table):
    model, layers = tiny(), [2, 0, 1, 0]
    sweep = Sweep(model, table, metrics.log_probability)
    scores = sweep.scores([{}, *({("write", layer): ZERO} for layer in layers)])
    score = metrics.scorer(model, model.encode(table), metrics.log_probability)
    for layer, row in zip(layers, scores[1:], strict=True):
        skipped = model.run_with_hooks(table, [(("write", layer), lambda x, hook: 0 * x)])
        assert_same(row, score(skipped)[0], 1e-5)
        assert gap(row, sweep.base_scores) > CLEARLY
    assert_same(scores[0], sweep.base_scores, 1e-5)


def test_a_mask_may_be_reused_between_variants(tiny, table):
    sweep, name = Sweep(tiny(), table), "blocks.1.mlp.hook_post"

    def reusing():
        mask = torch.zeros(96, dtype=torch.bool)
        for neuron in range(3):
            mask[:] = torch.arange(96) == neuron
            yield {name: Edit(torch.tensor(5), mask)}

    separate = [{name: Edit(torch.tensor(5), Where(neurons=neuron))} for neuron in range(3)]
    assert_same(sweep.scores(reusing()), sweep.scores(separate), 1e-6)


@pytest.mark.parametrize(
    "name", ["embed.hook_features", "blocks.1.mlp.hook_out", "unembed.hook_in"]
)
def test_gradients_equal_finite_differences(loaded, table, name):
    sweep = Sweep(loaded("tabicl-v2"), table)
    [slope] = sweep.gradients(name)
    target = noise_like(slope.value)
    up, down = sweep.scores(
        {name: Edit(target, torch.tensor(w))} for w in (2.0**-17, -(2.0**-17))
    ).mean(1)
    expected = (up - down) * 2**16
    assert abs(expected) > CLEARLY
    assert_same((slope.gradient * (target - slope.value)).sum(), expected, 1e-6)
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    sweep.score(sweep.differentiable({name: Edit(target, weight)})).mean().backward()
    assert_same(weight.grad, expected, 1e-6)
    assert all(w.grad is None and w.requires_grad for w in sweep.model.parameters())


@pytest.mark.parametrize(
    ("options", "variants", "message"),
    [
        ({}, [], "at least one variant"),
        ({}, [{"blocks.0.hook_write": torch.zeros(1)}], "dictionary of Edits"),
        ({}, [{"blocks.0.hook_write": Edit(torch.zeros(7))}], "does not fit 'blocks.0.hook_write'"),
        ({}, [{"blocks.0.hook_write": Edit(ZERO.value, torch.ones(7) > 0)}], "does not fit"),
        ({"path": Path("mlp.hook_post")}, [{}], "Only a hook_out or hook_write"),
        ({"path": Path(indirect=True)}, [{}], "needs something to hold"),
        ({"path": Path(receivers={"embed.hook_label": Where()})}, [{}], "within blocks"),
    ],
)
def test_bad_sweeps_name_the_cause(tiny, table, options, variants, message):
    with pytest.raises(InputError, match=message):
        Sweep(tiny(), table, **options).scores(variants)
