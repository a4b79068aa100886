"""How much arithmetic a pass does, and how fast the device can do it at best."""

from functools import cache, partial
from unittest.mock import patch

import torch
from measure import measure
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from hooked_tabular import HookedTabularTransformer, Inputs
from hooked_tabular.components import avx512, kernels
from hooked_tabular.sweeps.gradients import with_constant_weights


def operations(model: HookedTabularTransformer, inputs: Inputs) -> int:
    """Those of a pass's matrix products, in attention too. What it skips does not count."""
    attention = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda q, k, v, *rest, **options: sdpa_flop_count(q, k, v)
        )
    }
    with (
        patch.object(avx512, "is_faster", lambda: False),  # torch counts only its own operators
        FlopCounterMode(display=False, custom_mapping=attention) as counter,
    ):
        with_constant_weights(model)(inputs)
    return counter.get_total_flops()


@cache
@torch.no_grad()
def matmul_peak(device: torch.device) -> float:
    """Operations a second in float32: the best of torch's product and ours, on large squares."""
    squares = [torch.randn(n, n, device=device) for n in (1024, 2048, 4096)]
    return max(
        2 * len(x) ** 3 / measure(partial(product, x, x), 0.7, device.type).seconds
        for x in squares
        for product in (torch.matmul, kernels.linear)
    )
