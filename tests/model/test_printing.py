"""What a user sees on printing a model, a table, a cache or a layout."""

from hooked_tabular import interventions


def test_a_model_prints_its_stages_and_its_hooks(tiny):
    model = tiny("tabicl-v2")
    model.add_hook("blocks.0.hook_write", interventions.ablate())
    text = repr(model)
    assert f"  blocks: {model.cfg.n_layers} × (sample_attn, mlp)" in text
    assert "row_blocks" in text
    assert text.endswith(f"{len(model.hook_dict)} hook points, 1 hook attached")


def test_the_hook_table_has_every_name_and_its_axes(model):
    frame = model.hook_dict.to_frame()
    assert list(frame.index) == list(model.hook_dict)
    line = frame.loc["blocks.1.sample_attn.hook_pattern"]
    assert line.tolist() == ["blocks", 1, "batch, token, head, row, key_row"]
    printed = repr(model.hook_dict).splitlines()
    assert len(printed) == (frame["layer"].fillna(0) == 0).sum()
    assert any(f"blocks.{{0..{model.cfg.n_layers - 1}}}.hook_write" in line for line in printed)


def test_tables_caches_and_layouts_print_their_sizes_and_names(tiny, table):
    model = tiny()
    _, cache = model.run_with_cache(table, rows="test")
    assert "20 context rows, 5 test rows and 3 columns" in repr(table)
    assert "20 context and 5 test rows with labels" in repr(model.encode(table))
    assert f"{len(model.hook_dict)} names" in repr(cache)
    for part in ("rows='test'", "context 0:20, test 20:25", "c0 + c1", "<label>"):
        assert part in repr(cache)
