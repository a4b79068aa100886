"""Every public function gives the CPU's result on another device.

`make test` runs these on a simulated device, and `make test-gpu` on the one that it is given.
"""

import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
import simulated
import torch
import xarray as xr
from helpers import make_table, table_for
from standins import FAMILIES_AND_TASKS

import hooked_tabular as ht
from hooked_tabular import (
    ablations,
    activations,
    attention,
    attribution,
    circuits,
    corruptions,
    custom,
    effects,
    influence,
    interventions,
    lens,
    metrics,
    patching,
    plots,
    probes,
    representations,
    sae,
    training,
)
from hooked_tabular.core.config import TASKS
from hooked_tabular.studies import layer_dynamics, looking_glass, self_repair
from hooked_tabular.sweeps import Edit, Sweep
from hooked_tabular.upstream import verify

pytestmark = pytest.mark.device

DEVICE = os.environ.get("TEST_DEVICE", simulated.NAME)
Z, STREAM, LAYERS = "sample_attn.hook_z", "blocks.1.hook_resid_post", [1]
QUIET = {"progress": False}


@pytest.fixture(scope="module", autouse=True)
def _device():
    if DEVICE == simulated.NAME:
        simulated.register()
    torch.zeros(1, device=DEVICE)  # without the device, every test fails


def numbers(result):
    """All the values in a result, as one vector."""
    match result:
        case torch.Tensor():
            return result.detach().cpu().double().flatten().numpy()
        case xr.Dataset() | dict():
            return numbers(list(result.values()))
        case list() | tuple():
            return np.concatenate([numbers(part) for part in result])
        case pd.DataFrame():
            return numbers(result.select_dtypes("number").to_numpy())
    values = np.asarray(result).ravel()
    return values.astype(float) if values.dtype.kind in "biuf" else np.empty(0)


def assert_alike(work, load, tolerance=1e-4):
    ours, expected = (numbers(work(load(device=device))) for device in (DEVICE, "cpu"))
    assert np.nanmax(abs(expected)) > 0
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=tolerance)


def spoilt(table):
    return corruptions.shuffle_labels(corruptions.shuffle_column(table, "c0"))


def runs(model, table):
    output, cache = model.run_with_cache(table)
    inputs = model.encode(table)
    resid, layout = model.input_to_embed(table)
    return [
        *(output, model(table), model.predict(table), model.decode(output, table)),
        *(cache["pattern", 1, "sample_attn"], cache.decompose_resid(apply_ln=True, by_head=True)),
        *(model.resume(resid, layout, 0), metrics.scorer(model, inputs)(output)),
        model.with_context(table).predict(table.X_test),
        patching.activation_patch(model, table, spoilt(table), Z, layers=LAYERS, rows="test"),
        influence.rows(model, table, **QUIET),
    ]


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_each_family(tiny, family, task):
    table = table_for(task)
    table.X_context.iloc[2, 1] = np.nan
    assert_alike(partial(runs, table=table), partial(tiny, family, task))


def caches(model, table, folder):
    output, cache = model.run_with_cache(table, incl_bwd=True, grad=True)
    output.square().sum().backward()
    _, whole = model.run_with_cache(table)
    _, away = model.run_with_cache(table, rows="test", tokens="label", device="cpu")
    whole.save(folder / "cache.safetensors", STREAM)
    model.save_pretrained(folder / "model")
    loaded = ht.HookedTabularTransformer.from_pretrained(folder / "model", device=model.device)
    assert loaded.weights_hash() == model.weights_hash()
    return [
        *(cache[f"{STREAM}_grad"], whole.accumulated_resid(), whole.stack_head_results()),
        *(away.decompose_resid(apply_ln=True), loaded(table)),
        ht.ActivationCache.load(folder / "cache.safetensors", model.device)[STREAM],
        model.OV["sample_attn"]["test"],
        model.QK["sample_attn"]["test"] if len(model.stages) == 1 else 0,  # else it has none
    ]


def ready_made_hooks(model, table, folder):
    vectors = torch.linspace(-1, 1, 4 * model.cfg.d_model).view(4, -1).sin()
    direction = interventions.difference_of_means(vectors, np.array([True, True, False, False]))
    on_stream = [
        interventions.scale(0.5, rows="test"),
        *map(interventions.ablate, ("zero", "mean")),
        interventions.noise(0.5, tokens="label"),
        interventions.steer(direction, rows=[-1]),
        interventions.steer(interventions.random_direction(direction.to(model.device))),
        interventions.project_out(direction, vectors[0]),
        interventions.splice(torch.nn.Tanh(), rows="context"),
        interventions.confine(lambda x, hook: -x, rows="test"),
    ]
    hooks = [(STREAM, hook) for hook in on_stream]
    hooks.append(("blocks.1.sample_attn.hook_pattern", interventions.force_pattern()))
    return [model.run_with_hooks(table, [hook]) for hook in hooks]


def causal_effects(model, table, folder):
    run = partial(effects.causal_effects, model, table, layers=LAYERS, **QUIET)
    return [
        run(),
        run(ablations.Mean(), "sublayer"),
        run(ablations.Resample(spoilt(table)), "head"),
    ]


def patches(model, table, folder):
    arguments, options = (model, table, spoilt(table), Z, ("layer", "head")), {"layers": LAYERS}
    reduce = "balanced" if model.cfg.task == "classification" else "median"
    zeroed = [{f"blocks.1.{Z}": Edit(torch.zeros((), device=model.device))}]
    return [
        patching.activation_patch(*arguments, recovery=True, reduce=reduce, **options),
        patching.activation_patch(model, table, corruptions.add_noise(table), Z, "role"),
        patching.attribution_patch(*arguments, **options),
        patching.attribution_patch(*arguments, steps=2, **options),
        patching.path_patch(model, table, spoilt(table), Z, by=("layer", "head"), **options),
        patching.path_patch(
            model, table, spoilt(table), Z, "blocks.2.sample_attn.hook_q", **options
        ),
        Sweep(model, table).scores(zeroed),
    ]


def readings(model, table, folder):
    attended = attention.attended_rows(model, table)
    plots.lens(lens.logit_lens(model, table), model, table)
    return [
        *(attended, attention.top_rows(attended), attention.label_vote(model, table)),
        *(attention.entropy(model, table), attribution.direct_attribution(model, table, "head")),
        *(lens.logit_lens(model, table), representations.measure(model, table)["cosine"]),
        activations.collect(model, table, STREAM, **QUIET).values,
    ]


def tuned_lens(model, table, folder):
    lens.TunedLens.fit(model, n_tables=1, steps=1, **QUIET).save(folder / "lens.safetensors")
    return lens.TunedLens.load(folder / "lens.safetensors", model)(model, table)


def probing(model, table, folder):
    table = table_for(model.cfg.task, n_test=24)
    vectors = model.run_with_cache(table, STREAM, rows="test", tokens="label")[1][STREAM]
    return [
        probes.probe(model, table, table.X_test["c0"], sites=STREAM, **QUIET)["score"],
        probes.directions(vectors[0, :, 0], table.X_test["c0"]),
        probes.untrained(model)(table),
    ]


def influences(model, table, folder):
    rows, columns = (partial(f, model, table, **QUIET) for f in (influence.rows, influence.columns))
    return [rows(confirm=2), rows("drop", reduce=None), columns("drop"), columns(rows=[24])]


def page(model, table, folder):
    ht.inspect(model, table, rows=[24], **QUIET).save(folder / "page.html")
    return (folder / "page.html").stat().st_size > 10_000


def finding_circuits(model, table, folder):
    pair = table, spoilt(table)
    find = partial(circuits.find, model, *pair, size=4, by=("layer", "head"), **QUIET)
    found = find(method="attribution")
    edges = circuits.find_edges(found, model, *pair, steps=2, **QUIET)
    with model.hooks(found.hooks(model, *pair)):
        masked = model(table)
    return [
        *(masked, found.nodes["score"], len(find(steps=2).nodes), len(edges.edges)),
        circuits.faithfulness(found, model, *pair, n_random=1, **QUIET),
        circuits.curve(found, model, *pair, sizes=[0.5], n_random=1, **QUIET),
        circuits.head_scores(model, table, layers=LAYERS, **QUIET),
    ]


def dictionaries(model, table, folder):
    trained = sae.train(model, table, STREAM, n_latents=8, k=2, steps=2, **QUIET)
    trained.save(folder / "dictionary.safetensors")
    dictionary = sae.load(folder / "dictionary.safetensors")
    sae.describe(model, dictionary, table, **QUIET)
    sae.evaluate(model, dictionary, table, held_out=False, **QUIET)
    with model.saes({STREAM: dictionary}, keep_error=False):
        return model.run_with_cache(table, f"{STREAM}.hook_latents")[0]


def checks(model, table, folder):
    if len(model.stages) == 1:  # simulated, the check is slow on three stages
        return [verify.verify(model).passed, not custom.check(model).faults]
    return verify.verify(model, table).passed


def fine_tuning(model, table, folder):
    options = {"steps": 1, "device": model.device, "tables": {"t": table}, **QUIET}
    return training.train(model, learning_rate=1e-6, **options)(table)


def studies(model, table, folder):
    tables = {"t": table_for(model.cfg.task, n_test=12)}
    results = [self_repair.run(model, tables, folder / "repair", **QUIET).effects]
    if model.cfg.task == "classification":
        tables = {"t": make_table(n_test=12, n_classes=2)}
        settings = layer_dynamics.Settings(lens_tables=1, lens_steps=1)
        layer_dynamics.run(model, tables, folder / "dynamics", settings, **QUIET)
    else:
        settings = looking_glass.Settings(n_seeds=1, n_context=100, n_test=100, max_probe_depth=1)
        looking_glass.run(model, folder / "glass", settings, **QUIET)
    return results


ANALYSES = (
    *(caches, ready_made_hooks, causal_effects, patches, readings, tuned_lens, probing),
    *(influences, page, finding_circuits, dictionaries, checks, fine_tuning, studies),
)
TRAINED = (tuned_lens, dictionaries, fine_tuning)
"""A first step of Adam has the gradient's sign, which rounding decides where that is near 0."""


# One stack that regresses, and three stages with a head that attends.
@pytest.mark.parametrize(("family", "task"), [("tabpfn-v2", TASKS[1]), ("tabpfn-v3", TASKS[0])])
@pytest.mark.parametrize("analysis", ANALYSES, ids=lambda analysis: analysis.__name__)
def test_each_analysis(tiny, family, task, analysis, tmp_path, no_drawing, all_pooled):
    def work(model):
        (tmp_path / model.device.type).mkdir()
        return analysis(model, table_for(task), tmp_path / model.device.type)

    assert_alike(work, partial(tiny, family, task), 1e-2 if analysis in TRAINED else 1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_an_attached_estimator(tiny_path, task):
    from tabicl import TabICLClassifier, TabICLRegressor

    kind, table = TabICLRegressor if task == "regression" else TabICLClassifier, table_for(task)

    def work(device):
        estimator = kind(n_estimators=2, model_path=tiny_path("tabicl-v2", task), device=device)
        with ht.attach(estimator.fit(table.X_context, table.y_context)) as model:
            members = model.members(table.X_test, table.y_test)
            found = [influence.rows(model, table, **QUIET), *map(model.predict, members)]
            return [*found, estimator.predict(table.X_test)]

    assert_alike(work, lambda device: device, 1e-3)


def test_training_from_scratch_and_column_attention():
    def work(device):
        model = training.train(training.mini_config(TASKS[0], 1, 8, 2), 1, device=device, **QUIET)
        return attention.column_attention(model, make_table())

    assert_alike(work, lambda device: device, 1e-2)


@pytest.mark.skipif(DEVICE != simulated.NAME, reason="tests the simulation")
def test_the_simulated_device_refuses_what_real_ones_do():
    x = torch.arange(3.0).to(DEVICE)
    assert (x * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4]
    for fault in (lambda: x + torch.ones(3), lambda: torch.ones(3)[x.long()]):
        with pytest.raises(RuntimeError, match="device"):
            fault()
    for fault in (x.double, x.numpy, lambda: x.sum(dtype=torch.float64)):
        with pytest.raises((TypeError, RuntimeError), match="float64|numpy"):
            fault()
