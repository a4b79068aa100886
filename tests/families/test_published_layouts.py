"""At full size, the loader consumes exactly the published files' tensors, and refuses the rest."""

import hashlib
import json
import re

import pytest
import torch
from standins import kumo, limix, mitra, tabdpt, tabfm, tabicl, tabpfn
from tabicl._model.tabicl import TabICL

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared.base import Checkpoint
from hooked_tabular.families.shared.keymap import convert
from hooked_tabular.model.loading import read
from hooked_tabular.model.loading.load import plan
from hooked_tabular.model.loading.prior_labs import PACKAGED
from hooked_tabular.model.loading.registry import task_of

# The number of tensors in each published file, and the start of the SHA-256 of their names and
# shapes as sorted JSON. They come from third parties' records of the files.
LAYOUTS = {
    "tabpfn-v2-classifier": (81, "a90f989f350c932b"),
    "tabpfn-v2.5-classifier": (154, "79fd15bff142c819"),
    "tabpfn-v2.5-regressor": (121, "ae08fb7923a73a14"),
    "tabpfn-v2.6-classifier": (322, "235d08cc0040cd07"),
    "tabpfn-v2.6-regressor": (325, "8dd545eb56417147"),
    "tabpfn-v3-classifier": (510, "6123178a5e61563e"),
    "tabpfn-v3-regressor": (504, "1a1479118995a795"),
    "tabpfn-v3.5-classifier": (595, "7048ea445ee95cd9"),
    "tabpfn-v3.5-regressor": (595, "7048ea445ee95cd9"),
    "tabpfn-v3.5-multiclass-classifier": (595, "5a3e4d2f67d24706"),
    "tabpfn-v3.5-fast-classifier": (307, "d7b2a3ba6f15130d"),
    "tabpfn-v3.5-fast-regressor": (307, "d7b2a3ba6f15130d"),
    "limix-2m-classifier": (137, "73fb0a15cdc43ba8"),
    "limix-2m-regressor": (137, "73fb0a15cdc43ba8"),
    "mitra-classifier": (392, "79157dfb80c8bda9"),
    "mitra-v2-classifier": (392, "79157dfb80c8bda9"),
    "mitra-regressor": (393, "97262a954e6b6dfa"),
    "tabicl-v2-classifier": (391, "a180df24ea51f730"),
    "tabicl-v2-regressor": (347, "927ac824f006f48d"),
    "tabfm-1.0-classifier": (913, "e0896cadadf75aa8"),
    "tabfm-1.0-regressor": (918, "4b5a764027c5ddfa"),
}
# For these, only the number of stored values is on record.
COUNTS = {"limix-16m-classifier": 16_526_413, "tabicl-v1-classifier": 27_051_666}
TABPFN = {
    "tabpfn-v2": ("2", tabpfn.FULL),
    "tabpfn-v2.5": ("2.5", tabpfn.FULL_2_5),
    "tabpfn-v2.6": ("2.6", tabpfn.FULL_2_5),
    "tabpfn-v3": ("3", tabpfn.FULL_3),
    "tabpfn-v3.5": ("3.5", tabpfn.FULL_3_5),
    "tabpfn-v3.5-multiclass": ("3.5", tabpfn.FULL_3_5 | {"feat_agg_num_heads": 4}),
    "tabpfn-v3.5-fast": ("3.5", tabpfn.FULL_3_5 | {"nlayers": 8}),
}


def published(name):
    """The file's config, and its tensors as the publisher's module shapes them."""
    task, stem = task_of(name), name.rpartition("-")[0]
    if stem.startswith("tabpfn"):
        version, sizes = TABPFN[stem]
        if name == "tabpfn-v2.5-regressor":
            sizes = sizes | {"nlayers": 18}
        file = tabpfn.build(version, task, sizes)
        return Checkpoint(file["config"], file["state_dict"], file.get("architecture_name"))
    if stem.startswith("limix"):
        config = limix.small() if stem == "limix-2m" else limix.large()
        module = limix.build(config)
    elif stem.startswith("mitra"):
        config = mitra.config_for(task, mitra.FULL)
        module = mitra.build(config)
    elif stem.startswith("tabicl"):
        config = tabicl.config_for(task, tabicl.FULL_V2 if stem == "tabicl-v2" else tabicl.FULL)
        module = TabICL(**tabicl.V1_SWITCHES | config)
    else:
        config = tabfm.FULL if stem == "tabfm-1.0" else tabfm.FULL_1_1
        config = config | {"is_classifier": task == "classification"}
        module = tabfm.build(config)
    return Checkpoint(config, module.state_dict())


@pytest.mark.parametrize("name", [*LAYOUTS, *COUNTS, "tabfm-1.1-classifier", "tabfm-1.1-regressor"])
def test_every_tensor_is_consumed(name):
    with torch.device("meta"):
        checkpoint = published(name)
    shapes = {key: list(tensor.shape) for key, tensor in checkpoint.tensors.items()}
    count = sum(tensor.numel() for tensor in checkpoint.tensors.values())
    if name in LAYOUTS:
        digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()
        assert (len(shapes), digest[:16]) == LAYOUTS[name]
    else:
        assert count == COUNTS.get(name, pytest.approx(410e6, rel=0.01))

    assert_consumed(checkpoint, task_of(name))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("version", "n_tensors"), [("1.1", 16 * 15 + 8), ("1.2", 647), ("1.3", 679)]
)
def test_every_tensor_of_tabdpt_is_consumed(version, n_tensors, task):
    """The numbers of tensors in 1.2's and 1.3's files are on record."""
    config = tabdpt.FULL_1_1 if version == "1.1" else tabdpt.FULL
    with torch.device("meta"):
        tensors = tabdpt.build(version, config).state_dict()
    assert len(tensors) == n_tensors
    assert_consumed(Checkpoint({"model": config}, tensors), task)


@pytest.mark.parametrize(("size", "n_tensors"), [("small", 328), ("medium", 558), ("large", 556)])
def test_every_tensor_of_kumo_is_consumed(size, n_tensors):
    with torch.device("meta"):
        tensors = kumo.build("classification", size).state_dict()
    assert len(tensors) == n_tensors
    assert_consumed(Checkpoint({}, tensors), "classification")


def assert_consumed(checkpoint, task):
    model, keys = plan(HookedTabularTransformer, checkpoint, task)
    state = model.state_dict()
    filled = [(key, tensor.shape) for key, tensor in convert(keys, checkpoint.tensors, state)]
    assert sorted(filled) == sorted((k, x.shape) for k, x in state.items() if k not in PACKAGED)
    unused = checkpoint.tensors.keys() - {
        n for key in keys if key.targets for n in (key.source, key.times)
    }
    other_task = {
        "classification": r"reg_y_|.*regression|heads\.output_projection",
        "regression": r"cls_y_|.*(multiclass|classification|many_class)",
    }
    never_read = "feature_decoder|criterion.losses_per_bucket|.*query_transform.0.inv_freq"
    allowed = f"{never_read}|{other_task[task]}"
    assert not [key for key in unused if not re.match(allowed, key)]


@pytest.mark.parametrize(
    ("family", "section", "switch", "value"),
    [
        ("limix-2m", None, "seq_attn_serial", True),
        ("limix-2m", None, "cross_share_all_kv_heads", True),
        ("limix-2m", None, "tf_mlp_layer_type", "gated"),
        ("limix-2m", "preprocess_config_x", "normalize_on_train_only", False),
        ("limix-16m", None, "feature_positional_embedding_type", "learned"),
        ("limix-16m", None, "activation", "relu"),
        ("limix-16m", "encoder_config_y", "something_new", 1),
        ("mitra", None, "something_new", 1),
        ("tabicl-v2", None, "norm_first", False),
        ("tabicl-v2", None, "icl_ssmax", "ssmax-mlp"),
        ("tabicl-v2", None, "col_feature_group", "valid"),
        ("tabicl-v2", None, "col_affine", True),
        ("tabicl-v2", None, "something_new", 1),
        ("tabpfn-v2.6", None, "layernorm_type", "layernorm"),
        ("tabpfn-v3", None, "use_rope", False),
        ("tabpfn-v3", None, "icl_num_kv_heads", 1),
        ("tabpfn-v3.5", None, "use_qk_norm", False),
        ("tabpfn-v3.5", None, "feat_agg_use_softmax_scaling", True),
        ("tabpfn-v3.5", None, "something_new", 1),
        ("tabpfn-v2", None, "normalize_to_ranking", True),
        ("tabpfn-v2.5", None, "multiquery_item_attention_for_test_set", False),
        ("tabfm", None, "something_new", 1),
    ],
)
def test_a_switch_that_is_not_implemented_is_refused(tiny_path, family, section, switch, value):
    checkpoint = read.read(tiny_path(family, "regression"))
    (checkpoint.config[section] if section else checkpoint.config)[switch] = value
    with pytest.raises(CheckpointError, match=switch):
        plan(HookedTabularTransformer, checkpoint, "regression")


def test_an_unknown_layout_is_refused():
    with pytest.raises(CheckpointError, match="not that of a published.*'wte.weight'"):
        plan(HookedTabularTransformer, Checkpoint({}, {"wte.weight": torch.ones(1)}), None)
