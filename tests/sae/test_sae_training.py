"""Training a dictionary, scoring it, and keeping it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dictionaries import random_dictionary
from helpers import assert_same, bundled, has_cell_tokens, make_table, table_for
from safetensors.torch import save_file

from hooked_tabular import Table, activations, interventions, sae
from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.sae import trainer, training

SITE = "blocks.1.hook_resid_post"
SMALL = {"n_latents": 8, "k": 2, "steps": 12, "batch_size": 16}


def same_weights(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def explained(output, wanted):
    return 1 - float((output - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum())


@pytest.mark.parametrize("kind", ["topk", "batchtopk"])
def test_known_features_are_recovered_in_the_vectors_own_units(kind):
    generator = torch.Generator().manual_seed(0)
    features = F.normalize(torch.randn(48, 24, generator=generator))
    present = torch.rand(8000, 48, generator=generator) < 2 / 48
    vectors = 500 + 30 * (present * (0.5 + torch.rand(8000, 48, generator=generator))) @ features
    dictionary = sae.fit(vectors.numpy(), 64, 4, kind, steps=400, batch_size=128)
    assert (features @ dictionary.W_dec.T).amax(dim=1).mean() > 0.9
    assert explained(dictionary(vectors), vectors) > 0.9
    latents = dictionary.encode(vectors)
    assert 2 < (latents > 0).sum(dim=1).float().mean() < 4.2
    assert_same(dictionary.encode(vectors[:1]), latents[:1], 1e-3)  # whatever the batch


def test_on_the_bundled_model_most_variance_is_explained_and_few_latents_die(monkeypatch):
    model, site = bundled("mini-classifier"), "blocks.3.hook_resid_post"
    fitting, held_out = (
        torch.tensor(
            activations.collect(model, sae.PriorTables(model, n, 50, 80, 6, seed), site)[site]
        )
        for n, seed in ((70, 0), (40, 1))
    )

    def dead(dictionary):
        return (dictionary.encode(held_out).sum(dim=0) == 0).float().mean()

    dictionary = sae.fit(fitting, 256, 8, steps=800)
    assert explained(dictionary(held_out), held_out) > 0.9
    assert dead(dictionary) < 0.1
    monkeypatch.setattr(trainer, "REVIVAL", 0)
    assert dead(sae.fit(fitting, 256, 8, steps=300)) > 0.3


def test_every_family_trains_scores_and_describes_in_its_first_stage_and_its_last(model, table):
    for site, rows, tokens in (
        (
            f"{model.stages[0]}.0.hook_resid_post",
            None,
            "features" if has_cell_tokens(model) else None,
        ),
        ("blocks.0.sample_attn.hook_v", "context", None),
    ):
        dictionary = sae.train(model, table, site, rows=rows, tokens=tokens, **SMALL)
        _, cache = model.run_with_cache(table, site, rows, tokens)
        vectors = cache[site]
        if rows:  # a cache leaves key axes whole
            vectors = vectors[:, model.layouts(table)["blocks"].context_rows]
        vectors = vectors.flatten(3).flatten(0, 2)
        scores = sae.evaluate(model, dictionary, table, controls=False, held_out=False).summary
        assert_same(scores["explained_variance"], [explained(dictionary(vectors), vectors)])
        top = sae.describe(model, dictionary, table, top=1).top
        assert_same(
            top["activation"], dictionary.encode(vectors).amax(dim=0)[top["latent"].tolist()]
        )


def test_a_transcoder_predicts_the_output_from_the_input(tiny):
    model, table, names = (
        tiny(),
        make_table(20, 200),
        ["blocks.0.mlp.hook_in", "blocks.0.mlp.hook_out"],
    )
    dictionary = sae.train(model, table, names[1], 32, 8, transcoder=True, steps=150, batch_size=64)
    read, written = map(torch.tensor, activations.collect(model, table, names).values.values())
    assert explained(dictionary(read), written) > 0.9
    scores = sae.evaluate(model, dictionary, table, controls=False, held_out=False).summary
    assert_same(scores["explained_variance"], [explained(dictionary(read), written)])


@pytest.mark.parametrize("stop_at", [0, 7])
def test_a_stopped_run_resumes_to_the_same_weights(tiny, tmp_path, monkeypatch, stop_at):
    model, path, runs = tiny(), tmp_path / "checkpoint", []
    tables = [model.encode(make_table(seed=seed)) for seed in range(12)]
    options = {**SMALL, "buffer": 24}
    whole = sae.train(model, tables, SITE, **options)
    advance = trainer.Trainer.advance

    def stopping(self, pool):
        assert len(pool) <= 24
        if self.step == stop_at:
            raise KeyboardInterrupt
        advance(self, pool)

    model.add_hook(SITE, lambda x, hook: runs.append(1))
    model.add_hook("unembed.hook_in", lambda x, hook: pytest.fail("It ran past the site."))
    with monkeypatch.context() as patch:
        patch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(trainer.Trainer, "advance", stopping)
        with pytest.raises(KeyboardInterrupt):
            sae.train(model, tables, SITE, checkpoint=path, **options)
    for _ in range(2):  # the second finds it finished
        assert same_weights(sae.train(model, tables, SITE, checkpoint=path, **options), whole)
    assert len(runs) == 12
    assert whole.record["n_vectors"] == 12 * 3
    for change, name in (({"k": 3}, "'k'"), ({"tables": tables[1:]}, "'tables'")):
        with pytest.raises(InputError, match=f"differs in {name}"):
            sae.train(model, site=SITE, checkpoint=path, **{"tables": tables, **options, **change})


def test_a_checkpoint_replaces_no_other_file(tiny, table, tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="not a checkpoint"):
        sae.train(tiny(), table, SITE, checkpoint=path, **SMALL)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 9}, "more than n_latents"),
        ({"steps": 1.5}, "whole number"),
        ({"kind": "relu"}, "kind must be"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"rows": [0, 1]}, "tables of any shape"),
        ({"rows": "thinking"}, "rows must be one of"),
        ({"site": "hook_resid_post"}, "ambiguous"),
        ({"site": "blocks.0.sample_attn.hook_k"}, "selects nothing"),
        ({"site": "unembed.hook_out"}, "tokens=None"),
        ({"site": "embed.hook_label", "tokens": None}, "all the same"),
        ({"transcoder": True}, "an MLP's output"),
        ({"tables": []}, "one or more tables"),
        ({"n_latents": 10**12}, "Lower n_latents"),
        ({"buffer": 10**12}, "Lower buffer"),
    ],
)
def test_bad_requests_name_their_cause(tiny, table, options, message):
    with pytest.raises((ValueError, TooLargeError), match=message):
        sae.train(tiny(), **{"tables": table, "site": SITE, **SMALL, **options})


def test_vectors_that_are_not_finite_are_refused(tiny, table):
    with pytest.raises(InputError, match="NaN or infinity"):
        sae.fit(np.array([[0, 1], [np.nan, 2]]))
    model = tiny()
    model.add_hook(SITE, interventions.scale(torch.inf))
    with pytest.raises(InputError, match="Table 0: .* NaN or infinity"):
        sae.train(model, table, SITE)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_scores_are_those_of_plain_hooks(tiny, task):
    model, where = tiny(task=task), {"rows": "test", "tokens": "label"}
    tables = {"a": table_for(task), "b": table_for(task, n_test=9, n_columns=5, seed=1)}
    dictionary = random_dictionary(model, SITE)
    result = sae.evaluate(model, dictionary, tables, controls=False)
    for name, table in tables.items():
        inputs, found = model.encode(table), result.by_table.sel(table=name, dictionary="trained")
        base, spliced, ablated = (
            model.run_with_hooks(inputs, [(SITE, hook)])[0]
            for hook in (
                interventions.scale(1),
                interventions.splice(dictionary, **where),
                interventions.ablate("mean", **where),
            )
        )

        def loss(output, inputs=inputs):
            if task == "classification":
                return F.cross_entropy(output, inputs.y_test[0].long())
            error = model.unembed.readout(output) - inputs.y_test[0]
            return error.square().mean() / inputs.y_context.var(correction=0)

        kls = (
            F.kl_div(x.log_softmax(1), base.softmax(1), reduction="batchmean")
            for x in (spliced, ablated)
        )
        expected = [loss(base), loss(spliced), loss(ablated), loss(ablated) - loss(base), *kls]
        names = ["loss", "loss_spliced", "loss_ablated", "ablation_cost", "kl", "kl_ablated"]
        assert_same([float(found[n]) for n in names], torch.stack(expected), 1e-5)
        assert found["kl"] > 1e-3
    vectors = torch.tensor(activations.collect(model, tables, SITE)[SITE])
    fires, line = dictionary.encode(vectors) > 0, result.summary.loc["trained"]
    assert line["explained_variance"] == pytest.approx(
        explained(dictionary(vectors), vectors), 1e-4
    )
    assert line["explained_within"] < line["explained_variance"]
    assert_same(result.frequency[0], fires.float().mean(dim=0))
    assert_same(line[["l0", "dead"]], [fires.sum() / 14, (~fires.any(dim=0)).float().mean()])


def test_the_controls_and_what_counts_as_held_out():
    model, site = bundled("mini-classifier"), "blocks.5.hook_resid_post"
    prior, table = sae.PriorTables(model, 10, 30, 40, 3), make_table(40, 30)
    dictionary = sae.train(model, prior, site, 32, 4, steps=60)
    summary = sae.evaluate(model, dictionary, table).summary
    trained, untrained, other = (summary.loc[name] for name in summary.index)
    assert trained["explained_variance"] > untrained["explained_variance"] + 0.3
    assert trained["loss_recovered"] > max(0.8, untrained["loss_recovered"])
    assert other["loss"] > 2 * trained["loss"]
    with pytest.raises(InputError, match="Table 0: .* was trained on these rows"):
        sae.evaluate(model, dictionary, prior[1:])

    unlabelled = Table(table.X_context, table.y_context, table.X_test + 1)
    own = sae.train(model, table, site, **SMALL)
    without = sae.evaluate(model, own, unlabelled).summary
    assert without.loc["untrained model"].isna().all()
    assert without.loc["trained", ["loss", "kl"]].isna().tolist() == [True, False]
    given = sae.evaluate(model, own, unlabelled, trained_on=table).summary
    assert given["explained_variance"].notna().all()
    of_context = sae.train(model, table, site, rows="context", **SMALL)
    with pytest.raises(InputError, match="trained on these rows"):
        sae.evaluate(model, of_context, unlabelled)


def test_workers_give_the_same_results(tiny):
    from distributed import Client

    model = tiny()
    tables, held_out = sae.PriorTables(model, 3, 20, 5), [make_table(), make_table(seed=1)]

    def results(client):
        dictionary = sae.train(model, tables, SITE, **SMALL, client=client)
        scores = sae.evaluate(model, dictionary, held_out, controls=False, client=client)
        found = sae.describe(model, dictionary, held_out, client=client)
        return scores.summary, found.top, found.summary()

    with Client(n_workers=1, processes=False, dashboard_address=None) as client:
        for here, there in zip(results(None), results(client), strict=True):
            assert here.equals(there)


def test_a_saved_dictionary_keeps_its_weights_and_its_home(tiny, table, tmp_path):
    model, path = tiny(), tmp_path / "dictionary.safetensors"
    dictionary = sae.train(model, table, ("resid_post", -1), kind="batchtopk", **SMALL)
    dictionary.save(path)
    loaded = sae.load(path)
    assert same_weights(loaded, dictionary)
    assert (loaded.home, loaded.record, loaded.k) == (dictionary.home, dictionary.record, None)
    assert loaded.home.site == model.depths()[-1]
    model.cfg = replace(model.cfg, seed=model.cfg.seed + 1)
    with pytest.raises(InputError, match="other weights"), model.saes(loaded):
        pass
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(InputError, match="damaged"):
        sae.load(path)


def saelens_folder(folder, architecture, extra=None, **cfg):
    generator = torch.Generator().manual_seed(0)
    shapes = {"W_enc": (4, 6), "b_enc": (6,), "W_dec": (6, 4), "b_dec": (4,)}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(weights | (extra or {}), folder / "sae_weights.safetensors")
    cfg = {"architecture": architecture, "normalize_activations": "none", "k": 2, **cfg}
    (folder / "cfg.json").write_text(json.dumps(cfg))
    return weights.values()


@pytest.mark.parametrize(
    ("architecture", "extra", "subtracts", "rescales"),
    [
        ("topk", {}, True, False),
        ("topk", {}, False, True),
        ("standard", {}, True, False),
        ("jumprelu", {"threshold": torch.full((6,), 0.7)}, True, False),
        ("batchtopk", {"topk_threshold": torch.tensor(0.7, dtype=torch.float64)}, True, True),
        ("topk_transcoder", {}, False, True),
    ],
)
def test_saelens_folders_load(tmp_path, architecture, extra, subtracts, rescales):
    cfg = {"apply_b_dec_to_input": subtracts, "rescale_acts_by_decoder_norm": rescales}
    W_enc, b_enc, W_dec, b_dec = saelens_folder(tmp_path, architecture, extra, **cfg)
    x = torch.randn(50, 4, generator=torch.Generator().manual_seed(1))
    lengths = W_dec.norm(dim=1) ** rescales
    scores = ((x - b_dec * subtracts) @ W_enc + b_enc) * lengths
    latents = scores * (scores > (0.7 if extra else 0))
    if architecture.startswith("topk"):
        latents *= scores >= scores.topk(2).values[:, -1:]
    dictionary = sae.load(tmp_path, site=SITE, rows="test", tokens=None)
    assert_same(dictionary.encode(x), latents)
    assert_same(dictionary(x), latents / lengths @ W_dec + b_dec)
    assert dictionary.home == sae.Home(SITE, "test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "gated"}, "these load"),
        ({"normalize_activations": "layer_norm"}, "normalised by"),
        ({"activation_fn_str": "topk"}, "before SAELens 6"),
        ({"extra": {"W_skip": torch.ones(4, 4)}}, "It holds"),
        ({"k": 7}, "k must be"),
        ({"k": None}, "k must be"),
        ({}, "give 'rows', 'tokens'"),
    ],
)
def test_saelens_folders_that_would_mislead_are_refused(tmp_path, options, message):
    saelens_folder(tmp_path, **{"architecture": "topk", **options})
    with pytest.raises(InputError, match=message):
        sae.load(tmp_path, site=SITE)
