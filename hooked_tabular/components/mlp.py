"""The position-wise feed-forward sublayer."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import nn

from hooked_tabular.components.kernels import linear
from hooked_tabular.components.sublayer import Style, Sublayer
from hooked_tabular.components.weights import random_weight
from hooked_tabular.core.hooks import HookPoint
from hooked_tabular.core.layout import Crop, Resid
from hooked_tabular.core.run import Run
from hooked_tabular.errors import check_choice

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class MLP(Sublayer):
    """activation(pre), times pre_linear if `gated`. By default that is GELU, or SwiGLU."""

    mixes = ()

    def __init__(
        self, style: Style, d_mlp: int, gated: bool = False, activation: Activation | None = None
    ) -> None:
        super().__init__(style)
        self.activation = activation or ("silu" if gated else "gelu")
        check_choice("activation", self.activation, ACTIVATIONS)
        self.activate = ACTIVATIONS[self.activation]().forward
        self.gated, d_model, axes = gated, style.d_model, f"batch {style.rows} token d_mlp"
        self.W_in, self.b_in = random_weight(d_model, d_mlp, fan_in=d_model), style.new_bias(d_mlp)
        self.W_out, self.b_out = (
            random_weight(d_mlp, d_model, fan_in=d_mlp),
            style.new_bias(d_model),
        )
        self.hook_pre = HookPoint(axes, "inner", d_mlp=d_mlp)
        if gated:
            self.W_gate = random_weight(d_model, d_mlp, fan_in=d_model)
            self.b_gate = style.new_bias(d_mlp)
            self.hook_pre_linear = HookPoint(axes, "inner", d_mlp=d_mlp)
        self.hook_post = HookPoint(axes, "inner", d_mlp=d_mlp)

    def branch(self, x: Resid, run: Run, keep: Crop, *source: Resid) -> Resid:
        x = keep(x)
        if self.gated:
            pre = self.hook_pre(linear(x, self.W_gate, self.b_gate), run)
            post = self.activate(pre) * self.hook_pre_linear(linear(x, self.W_in, self.b_in), run)
        elif run.sees(self.hook_pre) or self.activation != "gelu":
            post = self.activate(self.hook_pre(linear(x, self.W_in, self.b_in), run))
        else:
            post = linear(x, self.W_in, self.b_in, gelu=True)
        return linear(self.hook_post(post, run), self.W_out, self.b_out)


def two_layers(
    d_in: int, d_hidden: int, d_out: int, approximate: str = "none", bias: bool = True
) -> nn.Sequential:
    """Linear, GELU, linear, without hook points: for decoders and embeddings."""
    return nn.Sequential(
        nn.Linear(d_in, d_hidden, bias), nn.GELU(approximate), nn.Linear(d_hidden, d_out, bias)
    )
