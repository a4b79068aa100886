"""Opening a saved dictionary: our file, or a folder that SAELens wrote."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from hooked_tabular.errors import InputError, naming, some
from hooked_tabular.sae.dictionary import FORMAT, Dictionary, Home
from hooked_tabular.system.devices import Device, choose_device

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
AFFINE = {"W_enc", "b_enc", "W_dec", "b_dec"}
ARCHITECTURES = {
    "standard": AFFINE,
    "topk": AFFINE,
    "batchtopk": AFFINE | {"topk_threshold"},
    "jumprelu": AFFINE | {"threshold"},
    "transcoder": AFFINE,
    "topk_transcoder": AFFINE,
    "jumprelu_transcoder": AFFINE | {"threshold"},
}
"""SAELens's names, each with the tensors that it stores. It exports BatchTopK as "jumprelu"."""


def load(path: str | Path, device: Device = "cpu", **place: Any) -> Dictionary:
    """Open a file that `Dictionary.save` wrote, or a folder that SAELens 6 saved.

    Args:
        place: `model`, `site`, `rows` and `tokens`, as in `Dictionary.moved`. SAELens records no
            rows or tokens, so its folder needs the last three.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        dictionary = _from_saelens(path)
        if missing := [name for name in ("site", "rows", "tokens") if name not in place]:
            raise InputError(
                f"SAELens does not record what {path} was trained on, so give {some(missing)} as "
                'in load(…, site="blocks.3.hook_resid_post", rows="test", tokens="label").'
            )
    else:
        tensors, fields = FORMAT.read_tensors(path)
        described = {name: fields[name] for name in ("k", "transcoder", "record")}
        dictionary = Dictionary(**{**tensors, **described}, home=Home(**fields["home"]))
    return (dictionary.moved(**place) if place else dictionary).to(choose_device(device))


def _from_saelens(folder: Path) -> Dictionary:
    try:
        cfg, stored = json.loads((folder / CONFIG).read_bytes()), load_file(folder / WEIGHTS)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {folder} as SAELens's {CONFIG} and {WEIGHTS}: {error}"
        ) from None
    with naming(folder):
        architecture = _architecture(cfg, set(stored))
        w = {name: x.float() for name, x in stored.items()}
        k = (cfg.get("k") or 0) if architecture.startswith("topk") else None
        threshold, transcoder = w.get("threshold", 0.0), architecture.endswith("transcoder")
        dictionary = Dictionary(
            *(w["W_enc"], w["b_enc"], w["W_dec"], w["b_dec"]),
            w.get("topk_threshold", threshold),
            k,
            transcoder,
            record={"saelens": cfg},
        )
    if not transcoder and not cfg.get("apply_b_dec_to_input", True):
        dictionary.b_enc += dictionary.b_dec @ dictionary.W_enc
    if cfg.get("rescale_acts_by_decoder_norm"):
        lengths = dictionary.W_dec.norm(dim=1)
        dictionary.W_enc *= lengths
        dictionary.b_enc *= lengths
        dictionary.W_dec /= torch.where(lengths == 0, 1, lengths)[:, None]
    return dictionary


def _architecture(cfg: Any, stored: set[str]) -> str:
    """Refused unless the folder holds all that decides its latents."""
    if not isinstance(cfg, dict) or "architecture" not in cfg:
        raise InputError(f"{CONFIG} names no architecture.")
    if {"activation_fn", "activation_fn_str"} & cfg.keys():
        raise InputError("It is from before SAELens 6. Load it with SAELens 6 and save it again.")
    if (architecture := str(cfg["architecture"])) not in ARCHITECTURES:
        raise InputError(f"It is {architecture!r}, and these load: {some(ARCHITECTURES)}.")
    if (normalisation := cfg.get("normalize_activations")) not in (None, "none"):
        raise InputError(
            f"Its weights are for activations normalised by {normalisation!r}. Only a "
            "normalisation that SAELens has folded into the weights, as it does when training "
            "ends, can be loaded."
        )
    if stored != ARCHITECTURES[architecture]:
        raise InputError(
            f"It holds {some(sorted(stored))}, and {architecture!r} needs "
            f"{some(sorted(ARCHITECTURES[architecture]))}. Save it with save_inference_model."
        )
    return architecture
