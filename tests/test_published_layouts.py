"""At full size, the loader consumes exactly the published files' tensors, and refuses the rest."""

import hashlib
import json

import pytest
import torch
from standins import limix, mitra, tabfm, tabicl, tabpfn
from tabicl._model.tabicl import TabICL
from tabpfn.architectures import tabpfn_v2

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.base import Checkpoint
from hooked_tabular.families.keymap import convert
from hooked_tabular.loading import read
from hooked_tabular.loading.load import plan
from hooked_tabular.loading.registry import task_of

# The number of tensors in each published file, and the start of the SHA-256 of their names and
# shapes as sorted JSON. They come from third parties' records of the files.
LAYOUTS = {
    "tabpfn-v2-classifier": (81, "a90f989f350c932b"),
    "limix-2m-classifier": (137, "73fb0a15cdc43ba8"),
    "limix-2m-regressor": (137, "73fb0a15cdc43ba8"),
    "mitra-classifier": (392, "79157dfb80c8bda9"),
    "mitra-regressor": (393, "97262a954e6b6dfa"),
    "tabicl-v2-classifier": (391, "a180df24ea51f730"),
    "tabicl-v2-regressor": (347, "927ac824f006f48d"),
    "tabfm-1.0-classifier": (913, "e0896cadadf75aa8"),
    "tabfm-1.0-regressor": (918, "4b5a764027c5ddfa"),
}
# For these, only the number of stored values is on record.
COUNTS = {"limix-16m-classifier": 16_526_413, "tabicl-v1-classifier": 27_051_666}


def published(name):
    """The file's config, and its tensors as the publisher's module shapes them."""
    task, stem = task_of(name), name.rpartition("-")[0]
    if stem == "tabpfn-v2":
        config = tabpfn.FULL | {"max_num_classes": 10}
        module = tabpfn_v2.get_architecture(tabpfn_v2.parse_config(config)[0])
        return Checkpoint(config, tabpfn.legacy_keys(module, config))
    if stem.startswith("limix"):
        config = limix.small() if stem == "limix-2m" else limix.large()
        module = limix.build(config)
    elif stem == "mitra":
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

    model, keys = plan(HookedTabularTransformer, checkpoint, task_of(name))
    state = model.state_dict()
    filled = [(key, tensor.shape) for key, tensor in convert(keys, checkpoint.tensors, state)]
    assert sorted(filled) == sorted((key, tensor.shape) for key, tensor in state.items())
    unused = {key.source.split(".")[0] for key in keys if not key.targets} & {
        k.split(".")[0] for k in shapes
    }
    other_head = "reg" if task_of(name) == "classification" else "cls"
    expected = {"feature_decoder", f"{other_head}_y_encoder", f"{other_head}_y_decoder"}
    assert unused == (expected if name.startswith("limix") else set())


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
        ("mitra", None, "dim_output", 1000),
        ("mitra", None, "something_new", 1),
        ("tabicl-v2", None, "norm_first", False),
        ("tabicl-v2", None, "icl_ssmax", "ssmax-mlp"),
        ("tabicl-v2", None, "col_feature_group", "valid"),
        ("tabicl-v2", None, "col_affine", True),
        ("tabicl-v2", None, "something_new", 1),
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
