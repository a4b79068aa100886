"""Copying the weights of torch's own modules into ours. What would not carry over is refused."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from hooked_tabular.components.attention import Attention
from hooked_tabular.components.block import Block
from hooked_tabular.components.mlp import ACTIVATIONS, MLP
from hooked_tabular.components.norm import Norm
from hooked_tabular.components.sublayer import Sublayer
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.errors import InputError, naming, nearest, some
from hooked_tabular.model import HookedTabularTransformer

Piece = nn.Module | Tensor
Source = Piece | Sequence[Piece]
Pairs = Iterator[tuple[Tensor, Tensor]]
"""Each of our tensors, with its new value."""

NORMS = (nn.LayerNorm, nn.RMSNorm)


def port(cfg: ModelConfig, parts: Mapping[str, Source]) -> HookedTabularTransformer:
    """A model of this config with the weights of your modules. Every weight must be given.

    Args:
        parts: For the path of each part of the model, such as `"blocks.0.mlp"`, what `convert`
            takes for it.
    """
    model = HookedTabularTransformer(cfg).eval()
    tensors = model.state_dict(keep_vars=True)
    targets = {**dict(model.named_modules()), **tensors}
    pairs: list[tuple[Tensor, Tensor]] = []
    for path, source in parts.items():
        if path not in targets:
            raise InputError(f"The model has no {path!r}. Nearest: {nearest(path, targets)}.")
        with naming(path):
            pairs += _pairs(targets[path], _pieces(source))
    given = {id(ours) for ours, _ in pairs}
    if missing := [name for name, tensor in tensors.items() if id(tensor) not in given]:
        raise InputError(f"Nothing in parts gives {some(missing)}.")
    _copy(pairs)
    return model


def convert(target: Piece, source: Source) -> None:
    """Copy the weights of `source` into one part of a model.

    | Target | Source |
    |---|---|
    | An attention | `nn.MultiheadAttention`; or `nn.Linear`s: q, k, v, out, or fused qkv, out |
    | An MLP | `nn.Linear`s: in, out, or gate, in, out |
    | A norm | `nn.LayerNorm` or `nn.RMSNorm` |
    | A block of an attention and an MLP | `nn.TransformerEncoderLayer` |
    | `nn.Linear` | `nn.Linear`; for a one-hot input, `nn.Embedding` or its weight |
    | Any other module | Modules of the same kinds and sizes, in order |
    | A weight | A tensor of its shape |

    A sublayer's source may list its norms and its activation too, and `nn.Sequential` counts as a
    list. A bias that the source lacks becomes 0, and a norm's weight 1.
    """
    _copy(list(_pairs(target, _pieces(source))))


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for ours, theirs in pairs:
        ours.copy_(theirs)


def _pieces(source: Source) -> list[Piece]:
    """The source as a flat list, without the modules that do nothing at inference."""
    if isinstance(source, list | tuple | nn.Sequential | nn.ModuleList):
        return [piece for part in source for piece in _pieces(part)]
    if not isinstance(source, nn.Module | Tensor):
        raise InputError(f"Expected a module, a tensor or a list of them, not {source!r}.")
    return [] if isinstance(source, nn.Dropout | nn.Identity) else [source]


def _pairs(target: Piece, pieces: list[Piece]) -> Pairs:
    match target, pieces:
        case Tensor(), [Tensor() as tensor]:
            yield from _tensor(target, tensor, "the tensor")
        case Block(), [nn.TransformerEncoderLayer() as layer]:
            yield from _encoder_layer(target, layer)
        case Sublayer(), _:
            yield from _sublayer(target, pieces)
        case Norm(), [nn.LayerNorm() | nn.RMSNorm() as norm]:
            yield from _norm(target, norm)
        case nn.Linear(), [nn.Linear() as linear]:
            yield from _tensor(target.weight, linear.weight, "the weight")
            yield from _optional(target.bias, linear.bias, "a bias")
        case nn.Linear(), [nn.Embedding(weight=table, max_norm=None) | (Tensor() as table)]:
            yield from _table(target, table)
        case nn.Sequential(), _ if len(ours := _pieces(target)) == len(pieces):
            for part, piece in zip(ours, pieces, strict=True):
                yield from _pairs(part, [piece])
        case nn.Sequential(), _ if len(layers := _weighted(_pieces(target))) == len(pieces):
            yield from _pairs(nn.Sequential(*layers), pieces)
        case nn.Module(), [nn.Module() as same] if _same_kind(target, same):
            theirs = same.state_dict()
            for name, tensor in target.state_dict(keep_vars=True).items():
                yield from _tensor(tensor, theirs[name], name)
        case _:
            raise InputError(f"{_describe(pieces)} cannot be converted to {_describe([target])}.")


def _sublayer(target: Sublayer, pieces: list[Piece]) -> Pairs:
    ours = [n for n in (target.pre_norm, target.out_norm, target.post_norm) if n is not None]
    norms = [piece for piece in pieces if isinstance(piece, NORMS)]
    if norms and len(norms) != len(ours):
        raise InputError(f"The source has {len(norms)} norms, and the sublayer {len(ours)}.")
    for norm, theirs in zip(ours, norms, strict=False):
        yield from _norm(norm, theirs)
    rest = [piece for piece in pieces if not isinstance(piece, NORMS)]
    if isinstance(target, Attention):
        yield from _attention(target, rest)
    elif isinstance(target, MLP):
        yield from _mlp(target, rest)
    elif rest:
        raise InputError(f"Give each module of a {type(target).__name__} under its own path.")


def _attention(target: Attention, pieces: list[Piece]) -> Pairs:
    match pieces:
        case [nn.MultiheadAttention(out_proj=out) as attention]:
            if attention.num_heads != target.n_heads:
                raise InputError(
                    f"The source has {attention.num_heads} heads, and the config {target.n_heads}."
                )
            fused = attention.in_proj_weight, attention.in_proj_bias
            if attention.bias_k is not None or attention.add_zero_attn or fused[0] is None:
                raise InputError("add_bias_kv, add_zero_attn, kdim and vdim are not supported.")
            projections = _thirds(*fused)
        case [nn.Linear() as qkv, nn.Linear() as out] if qkv.out_features % 3 == 0:
            projections = _thirds(qkv.weight, qkv.bias)
        case [nn.Linear() as q, nn.Linear() as k, nn.Linear() as v, nn.Linear() as out]:
            projections = [(linear.weight, linear.bias) for linear in (q, k, v)]
        case _:
            raise InputError(
                "An attention takes a MultiheadAttention, four Linears (q, k, v, out) or two "
                f"(fused qkv, out), not {_describe(pieces)}."
            )
    n_heads, d_head, d_model = target.W_O.shape
    for letter, (weight, bias) in zip("QKV", projections, strict=True):
        _require_shape(weight, (n_heads * d_head, d_model), f"the weight of {letter}")
        heads = rearrange(weight, "(head d_head) d_model -> head d_model d_head", head=n_heads)
        yield getattr(target, f"W_{letter}"), heads
        bias = None if bias is None else bias.view(n_heads, d_head)
        yield from _optional(getattr(target, f"b_{letter}"), bias, "a bias")
    _require_shape(out.weight, (d_model, n_heads * d_head), "the output's weight")
    yield target.W_O, out.weight.T.unflatten(0, (n_heads, d_head))
    yield from _optional(target.b_O, out.bias, "a bias")


def _thirds(weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor | None]]:
    return list(zip(weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3), strict=True))


def _mlp(target: MLP, pieces: list[Piece]) -> Pairs:
    names = ("gate", "in", "out") if target.gated else ("in", "out")
    linears = [piece for piece in pieces if isinstance(piece, nn.Linear)]
    others = [piece for piece in pieces if not isinstance(piece, nn.Linear)]
    if len(linears) != len(names) or len(others) > 1:
        raise InputError(f"This MLP takes the Linears {names}, not {_describe(pieces)}.")
    if others and not _same_kind(ACTIVATIONS[target.activation](), others[0]):
        raise InputError(
            f"The source has {_describe(others)}, and the config activation={target.activation!r}."
        )
    for name, linear in zip(names, linears, strict=True):
        yield from _tensor(getattr(target, f"W_{name}"), linear.weight.T, f"W_{name}")
        yield from _optional(getattr(target, f"b_{name}"), linear.bias, "a bias")


def _norm(target: Norm, norm: nn.LayerNorm | nn.RMSNorm) -> Pairs:
    kind = "layer" if isinstance(norm, nn.LayerNorm) else "rms"
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    if (kind, eps) != (target.style.kind, target.style.eps):
        raise InputError(
            f"The source needs norm_kind={kind!r} and norm_eps={eps!r}, and the config has "
            f"{target.style.kind!r} and {target.style.eps!r}."
        )
    yield from _optional(target.weight, norm.weight, "a norm's weight", absent=1)
    yield from _optional(target.bias, getattr(norm, "bias", None), "a norm's bias")


def _encoder_layer(target: Block, layer: nn.TransformerEncoderLayer) -> Pairs:
    match list(target.sublayers.values()):
        case [Attention() as attention, MLP() as mlp]:
            pass
        case _:
            raise InputError(
                f"The source is an attention and an MLP, and the block {some(target.sublayers)}."
            )
    if layer.norm_first != (mlp.pre_norm is not None):
        raise InputError(f"The source needs norm={'pre' if layer.norm_first else 'post'!r}.")
    # The activation may be a plain function, so it is known by its values.
    probe = torch.linspace(-3, 3, 13)
    if not layer.activation(probe.clone()).equal(ACTIVATIONS[mlp.activation]()(probe)):
        raise InputError(f"The source's activation is not the config's, {mlp.activation!r}.")
    yield from _sublayer(attention, [layer.norm1, layer.self_attn])
    yield from _sublayer(mlp, [layer.norm2, layer.linear1, layer.linear2])


def _table(target: nn.Linear, table: Tensor) -> Pairs:
    if len(table) == target.in_features + 1:
        raise InputError(
            "The table has one vector more than there are classes. If the last is for test rows, "
            'give weight[:-1] here, and weight[-1:] as "embed.unknown_label".'
        )
    _require_shape(table, target.weight.T.shape, "the table")
    yield target.weight, table.T
    yield from _optional(target.bias, None, "a bias")


def _optional(ours: Tensor | None, theirs: Tensor | None, what: str, absent: float = 0) -> Pairs:
    if ours is not None:
        yield from _tensor(ours, torch.full_like(ours, absent) if theirs is None else theirs, what)
    elif theirs is not None:
        raise InputError(f"The source has {what}, and the config has none.")


def _tensor(ours: Tensor, theirs: Tensor, what: str) -> Pairs:
    if ours.squeeze().shape == theirs.squeeze().shape and ours.squeeze().ndim == 1:
        theirs = theirs.reshape(ours.shape)  # a vector, however many axes of 1 it has
    _require_shape(theirs, ours.shape, what)
    yield ours, theirs


def _require_shape(tensor: Tensor, shape: Sequence[int], what: str) -> None:
    if tensor.shape != tuple(shape):
        raise InputError(
            f"In the source {what} is {tuple(tensor.shape)}, and the config needs {tuple(shape)}."
        )


def _weighted(pieces: list[Piece]) -> list[nn.Module]:
    return [piece for piece in pieces if isinstance(piece, nn.Module) and piece.state_dict()]


def _same_kind(ours: nn.Module, theirs: Piece) -> bool:
    """Torch prints a module's sizes and settings. Working in place changes no value."""
    return type(ours) is type(theirs) and repr(ours) == repr(theirs).replace("inplace=True", "")


def _describe(pieces: list[Piece]) -> str:
    def one(piece: Piece) -> str:
        if isinstance(piece, Tensor):
            return f"a tensor of shape {tuple(piece.shape)}"
        if isinstance(piece, nn.Sequential):
            return f"[{_describe(list(piece))}]"
        return f"{type(piece).__name__}({piece.extra_repr()})"

    return ", ".join(map(one, pieces)) or "Nothing"
