"""Figures draw the result's own numbers under the user's own names."""

import numpy as np
import pytest
from helpers import assert_same, has_cell_tokens, make_table
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from hooked_tabular import (
    Table,
    ablations,
    attention,
    corruptions,
    effects,
    lens,
    patching,
    plots,
    probes,
)
from hooked_tabular.errors import InputError

BAD_MATHS = r"$\frac{$"


def named(table, columns, classes):
    x, y = (table.X_context, table.X_test), (table.y_context, table.y_test)
    x = [part.set_axis(columns, axis=1) for part in x]
    y = [part.map(dict(enumerate(classes))) for part in y]
    return Table(x[0], y[0], x[1], y[1])


def drawn(figure):
    FigureCanvasAgg(figure).draw()
    return figure


def texts(figure):
    return {text.get_text() for text in drawn(figure).findobj(Text)}


def lines(figure, panel=0):
    """Each legend entry's values."""
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    return {n: line.get_ydata() for n, line in zip(names, figure.axes[panel].lines, strict=False)}


def cells(ax, shape):
    image = ax.images[0].get_array()
    return image[:: image.shape[0] // shape[0], :: image.shape[1] // shape[1]].data


def patched(model, table, site, by):
    corrupt = corruptions.shuffle_column(table, table.columns[0])
    return patching.activation_patch(model, table, corrupt, site, by)


def test_effects_of_layers_are_lines_through_the_donors_mean(tiny, table):
    donors = ablations.Resample([make_table(seed=1), make_table(seed=2)])
    result = effects.causal_effects(tiny(), table, donors, freeze=["sublayers", "layers"])
    shown, mean = lines(plots.effects(result)), result.mean("donor")
    assert_same(shown["total effect"], mean["te"])
    assert_same(shown["direct effect, layers frozen"], mean["de"].sel(freeze="layers"))
    assert not pyplot.get_fignums()


def test_effects_of_heads_are_a_map_with_each_head_named(tiny, table):
    result = effects.causal_effects(tiny(), table, unit="head")
    ax = plots.effects(result).axes[1]
    names = [label.get_text() for label in plots.effects(result).axes[0].get_yticklabels()]
    values = cells(ax, (len(names), result.sizes["layer"]))
    assert ax.get_title() == "direct effect"
    assert_same(values[names.index("sample_attn 1")], result["de"].loc[:, "sample_attn", 1])


def test_patching_of_one_two_and_three_dimensions(tiny, table):
    result = patched(tiny(), table, "sample_attn.hook_z", ("layer", "token", "head"))
    by_layer = result.isel(head=0, token=0)
    assert_same([bar.get_width() for bar in plots.patching(by_layer).axes[0].patches], by_layer)
    by_token = result.isel(head=1).transpose("token", "layer")
    ax = plots.patching(by_token.T).axes[0]
    assert_same(cells(ax, by_token.shape), by_token)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(result["token"].values)
    assert sum(ax.images[0].get_clim()) == 0
    assert sum(bool(ax.images) for ax in plots.patching(result).axes) == min(result.shape)


def test_a_hundred_columns_are_all_named_and_no_names_overlap(tiny):
    columns = [f"a fairly long name for column {i}" for i in range(100)]
    table = named(make_table(n_columns=100), columns, "abc")
    figure = drawn(plots.attention(attention.column_attention(tiny("mitra"), table)))
    labels = figure.axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == [*columns, "<label>"]
    boxes = [label.get_window_extent() for label in labels]
    assert all(upper.y0 >= lower.y1 for upper, lower in zip(boxes, boxes[1:], strict=False))
    assert min(box.x0 for box in boxes) >= 0


def test_every_column_of_a_token_is_named(tiny):
    columns = [f"units of the second semester ({kind})" for kind in "abcde"]
    table = named(make_table(n_columns=5), columns, "abc")
    result = attention.column_attention(tiny("tabicl-v2"), table)
    labels = drawn(plots.attention(result)).axes[0].get_yticklabels()
    assert " + ".join(columns[i] for i in (1, 2, 4)) in [label.get_text() for label in labels]
    assert min(label.get_window_extent().x0 for label in labels) >= 0


def test_names_are_never_read_as_mathematics(tiny, table):
    model, table = tiny("mitra"), named(table, [BAD_MATHS, "b", "c"], [BAD_MATHS, "_low", "z"])
    result = patched(model, table, "hook_resid_pre", ("layer", "token"))
    assert BAD_MATHS in texts(plots.patching(result))
    assert BAD_MATHS in texts(plots.patching(result[0]))
    assert {BAD_MATHS, "_low"} <= texts(plots.attention(attention.label_vote(model, table)))
    outputs = lens.logit_lens(model, table)
    assert f"class {BAD_MATHS}" in texts(plots.lens(outputs, model, table, table.X_test.index[0]))


def test_attended_rows_are_sorted_by_class_on_both_axes(tiny, table):
    weights = attention.attended_rows(tiny(), table).sel(layer=1)
    ax = plots.attention(weights).axes[0]
    rows, context = (
        np.argsort(y.to_numpy(), kind="stable") for y in (table.y_test, table.y_context)
    )
    assert_same(cells(ax, (5, 20)), weights.mean("head").to_numpy()[rows][:, context])
    assert ax.get_title() == "layer 1, mean over head"


def test_every_family_s_attention_can_be_drawn(model, table):
    within_rows = [attention.column_attention] if has_cell_tokens(model) else []
    for summary in (*within_rows, attention.label_vote, attention.entropy):
        result = summary(model, table)
        limits = plots.attention(result).axes[0].images[0].get_clim()
        assert 0 == limits[0] < limits[1] <= result.max()


def test_the_lens_ends_at_the_model_s_own_prediction(tiny, table):
    model, table = tiny(), named(table, list("xyz"), ["own", "rent", "free"])
    outputs, row = lens.logit_lens(model, table), table.X_test.index[3]
    right = lines(plots.lens(outputs, model, table))["all rows"]
    assert right[-1] == (model.predict(table) == table.y_test).mean()
    shown = lines(plots.lens(outputs, model, table, row=row))
    final = [shown[f"class {name}"][-1] for name in ("free", "own", "rent")]
    assert_same(final, model.predict_proba(table)[3])


def test_a_regressor_s_lens_is_in_the_target_s_units(regressor):
    table = make_table(n_classes=0)
    [error] = plots.lens(lens.logit_lens(regressor, table), regressor, table).axes[0].lines[:1]
    expected = np.sqrt(np.square(regressor.predict(table) - table.y_test).mean())
    assert_same(error.get_ydata()[-1], expected)


def test_a_probe_is_drawn_with_every_control(tiny):
    table = make_table(n_test=40)
    result = probes.probe(tiny(), table, {BAD_MATHS: table.X_test["c1"]})
    figure = plots.probes(result)
    assert f"{BAD_MATHS}: R²" in texts(figure)
    for key, name in plots.PROBE_SERIES.items():
        drawn = result[key][0].clip(min=-0.5)  # lower values are marked at the floor
        assert_same(lines(figure)[name], drawn.broadcast_like(result["site"]))


def test_the_wrong_kind_of_result_is_refused(tiny, table):
    model = tiny()
    per_row = effects.causal_effects(model, table, reduce=None)
    with pytest.raises(InputError, match="reduce_rows"):
        plots.effects(per_row)
    for plot in (plots.patching, plots.probes, plots.attention):
        with pytest.raises(InputError, match="Expected"):
            plot(per_row)
    with pytest.raises(InputError, match="this model and table"):
        plots.lens(lens.logit_lens(model, table), model, make_table(n_test=6))
    with pytest.raises(InputError, match="must name one test row"):
        plots.lens(lens.logit_lens(model, table), model, table, row=0)
