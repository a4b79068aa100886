"""Writing a model in its publisher's layout, so that the publisher's code can run it."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from hooked_tabular.errors import CheckpointError
from hooked_tabular.families.shared.base import Reader
from hooked_tabular.families.shared.keymap import revert
from hooked_tabular.families.tabicl import LENGTH_SCALING, TabICLConfig
from hooked_tabular.families.tabpfn_v2 import TabPFNv2Config
from hooked_tabular.model import HookedTabularTransformer

Tensors = dict[str, Tensor]


def _tabpfn_v2(cfg: TabPFNv2Config, tensors: Tensors) -> dict[str, Any]:
    if cfg.task == "regression":
        tensors["criterion.losses_per_bucket"] = torch.zeros(cfg.d_out)
    config = {
        "emsize": cfg.d_model,
        "nhead": cfg.n_heads,
        "nlayers": cfg.n_layers,
        "features_per_group": cfg.columns_per_token,
        "max_num_classes": cfg.d_out if cfg.task == "classification" else 0,
        "num_buckets": cfg.d_out,
        "seed": cfg.seed,
    }
    return {"state_dict": tensors, "config": config, "architecture_name": "tabpfn_v2"}


def _tabicl(cfg: TabICLConfig, tensors: Tensors) -> dict[str, Any]:
    classify = cfg.task == "classification"
    config = {
        "max_classes": cfg.d_out if classify else 0,
        **({} if classify else {"num_quantiles": cfg.d_out}),
        "embed_dim": cfg.d_cell,
        "col_num_blocks": cfg.n_column_layers,
        "col_nhead": cfg.n_column_heads,
        "col_num_inds": cfg.n_inducing,
        "col_affine": cfg.affine_columns,
        "col_feature_group": "same" if cfg.columns_per_token else False,
        "col_feature_group_size": cfg.columns_per_token or 1,
        "col_target_aware": cfg.labels_cells,
        "col_ssmax": cfg.scales_column_queries and LENGTH_SCALING[0],
        "row_num_blocks": cfg.n_row_layers,
        "row_nhead": cfg.n_row_heads,
        "row_num_cls": cfg.n_cls,
        "row_rope_interleaved": cfg.interleaved_rope,
        "icl_num_blocks": cfg.n_layers,
        "icl_nhead": cfg.n_heads,
        "icl_ssmax": cfg.scales_block_queries and LENGTH_SCALING[0],
        "ff_factor": cfg.d_mlp // cfg.d_model,
        "bias_free_ln": not cfg.norm_bias,
    }
    return {"state_dict": tensors, "config": config}


WRITERS: dict[str, Callable[[Any, Tensors], dict[str, Any]]] = {
    "tabpfn-v2": _tabpfn_v2,
    "tabicl": _tabicl,
}


def exported(model: HookedTabularTransformer) -> Path:
    """A file with the model in its publisher's layout. It lasts as long as the process."""
    cfg, ours = model.cfg, {name: x.cpu() for name, x in model.state_dict().items()}
    if cfg.family not in WRITERS or not isinstance(model.family, Reader):
        raise CheckpointError(
            f"A {cfg.family} model cannot be written in a publisher's layout; only "
            f"{' and '.join(WRITERS)} models can."
        )
    content = WRITERS[cfg.family](cfg, revert(model.family.keys(cfg, [], list(ours)), ours))
    path = Path(_folder().name) / f"{model.weights_hash()[:16]}-{cfg.seed}-{cfg.task}.ckpt"
    torch.save(content, path)
    try:  # a publisher's config cannot give every size that ours can
        HookedTabularTransformer.from_pretrained(path, cfg.task, "cpu")
    except CheckpointError as error:
        raise CheckpointError(f"The publisher's layout cannot hold this model. {error}") from None
    return path


@cache
def _folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="hooked-tabular-")
