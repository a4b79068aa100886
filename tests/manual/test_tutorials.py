"""Each notebook runs in a kernel, and then its answer is checked against what it computed."""

from pathlib import Path
from textwrap import dedent

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "tutorials").glob("*.ipynb"))
CLAIMS = {
    "1_first_look": """
        assert accuracy > 0.95
        assert abs(own_class[0] - 1 / 3).max() < 0.03
        assert own_class[-1].min() > 0.85
    """,
    "2_hooks": """
        assert shares["every layer"] == shares["layer 2"] == 0
        assert shares.drop(["every layer", "layer 2"]).min() > shares["nowhere"] / 2
        assert accuracies.drop("every layer").min() > 0.95 and accuracies["every layer"] < 0.5
    """,
    "3_patching": """
        assert set(stream.idxmax("token").values) == {"income + rooms"}
        assert across_rows.to_series().idxmax() == (2, "income + rooms")
        assert 0.45 < across_rows.max() < 0.55
        direct, through_values = paths.values()
        assert abs(direct).max() < 0.05 and 0.1 < through_values[2] < 0.15
        assert within_row.to_series().idxmax() == (5, "<label>") and 0.75 < within_row.max() < 0.85
        assert 0.05 < heads[5].min() and heads[5].max() < 0.25
        assert abs(across_rows.sel(token="<label>")).max() < 0.05
    """,
    "4_self_repair": """
        mean = result.mean("donor").sel(freeze="sublayers")
        assert (mean["te"] > 2 * mean["de"])[:-1].all() and abs(mean["ce"][-1]) < 1e-4
        regions = study.effects["region"]
        assert len(regions) == 30 and not regions.str.contains("repair").any()
        assert (regions == "indirectly important").mean() > 0.5
        assert study.verdict.headline.startswith("No evidence")
    """,
    "5_lens_and_probes": """
        assert (by_lens > 0.5).idxmax() == 2 and (by_lens > 0.95).idxmax() == 6
        assert result[["score", "untrained"]].isel(site=1).to_array().min() > 0.95
        assert 0 < abs(before - after) < 0.01
    """,
    "6_your_estimator": """
        assert difference < 1e-4 and (estimator.predict_proba(X_test) == untouched).all()
        assert len({tuple(cache.layout.classes) for cache in caches}) > 1
        assert (drops.idxmax("layer") == 2).all() and (drops.idxmin("layer") == 4).all()
        assert min(accuracies.values()) > 0.9
    """,
    "7_steering_and_sae": """
        assert steered["steered"].iloc[-1] > 0.95 and steered["steered"].iloc[:4].max() < 0.5
        assert steered["control"].between(0.15, 0.35).all()
        trained, untrained, other = (line for _, line in scores.summary.iterrows())
        assert trained[["explained_variance", "loss_recovered"]].min() > 0.9
        assert untrained["explained_variance"] < 0.5 < other["explained_variance"]
        assert trained["ablation_cost"] > 1 and len(set(latent_of.values())) == 4
        assert list(pushed.idxmax(axis=1)) == list(latent_of)
    """,
    "8_why_this_prediction": """
        assert rows["prediction"] == "benign" and rows["score"] > 5 and abs(rows).max() < 0.25
        top = {name.removeprefix("mean ") for name in columns.to_series().nlargest(5).index}
        assert top == {"concavity", "radius", "area", "perimeter", "texture"}
        assert rows["correlation"] > 0.9 and min(auc, usual_auc) > 0.95
    """,
    "9_your_own_model": """
        [port] = [cell for cell in In if "custom." + "port(" in cell]
        assert len(port.splitlines()) <= 20 and "hooked_tabular." not in port
        assert report.errors["parity"] < 1e-5 and accuracy > 0.85
        assert restored.sel(layer=0, token="a + b") > 0.75
        assert abs(restored.sel(token="<label>")).max() < 0.3
        assert ((heads["te"] / heads["clean"]).sel(sublayer="feature_attn").max("head") > 0.3).all()
    """,
    "10_a_circuit": """
        assert len(circuit.all_nodes) == 324 and result["faithfulness"] > 0.8
        assert max(abs(result["complement"]), abs(result["best_random"])) < 0.05
        assert of_edges["faithfulness"] > 0.7
        assert max(left["copy"], left["look up"], left["move"]) < 0.2
        assert 0.75 < left["look up at the label"] < 0.85
        assert len(heads) and heads["near"].min() > 0.4 and heads["noise"].max() < 0.16
        assert heads["near_chance"].between(0.1, 0.13).all()
        assert heads["vote"].between(0.6, 0.9).all() and 0.75 < heads["vote"].mean() < 0.87
        assert scores["vote"].xs(2, level="token").max() > heads["vote"].max()
    """,
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_shows_what_it_says(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0].source.startswith('MODEL = "mini-') or "own_model" in path.stem
    assert not any(cell.outputs for cell in code), "Stored outputs go stale: clear them."
    notebook.cells.append(nbformat.v4.new_code_cell(dedent(CLAIMS[path.stem])))
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    monkeypatch.chdir(tmp_path)
    NotebookClient(notebook, kernel, timeout=600).execute(cleanup_kc=True)
    shown = {kind for cell in code for output in cell.outputs for kind in output.get("data", ())}
    assert shown & {"image/png", "text/html"}
