"""From a regression head's output to a prediction of the target."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hooked_tabular.components.weights import initial

# A half-normal's mean, sqrt(2 / pi), over its median, the normal's upper quartile.
HALF_NORMAL_MEAN_PER_MEDIAN = math.sqrt(2 / math.pi) / 0.6744897501960817


class BarDistribution(nn.Module):
    """A softmax over buckets of the target.

    An inner bucket is uniform. An outer one is a half-normal that starts at its inner border and
    has the bucket's width as its median.
    """

    borders: Float[Tensor, " border"]

    def __init__(self, n_buckets: int) -> None:
        super().__init__()
        even = initial((n_buckets + 1,), lambda: torch.linspace(-4, 4, n_buckets + 1))
        self.register_buffer("borders", even)

    @property
    def bucket_means(self) -> Float[Tensor, " bucket"]:
        widths = self.borders.diff()
        means = self.borders[:-1] + widths / 2
        means[0] = self.borders[1] - widths[0] * HALF_NORMAL_MEAN_PER_MEDIAN
        means[-1] = self.borders[-2] + widths[-1] * HALF_NORMAL_MEAN_PER_MEDIAN
        return means

    def forward(
        self, logits: Float[Tensor, "*row bucket"], temperature: float = 1.0
    ) -> Float[Tensor, "*row"]:
        """The distribution's mean."""
        means = self.bucket_means.to(logits.device).to(logits)  # its device may have no float64
        return (logits / temperature).softmax(dim=-1) @ means


class EqualBins(BarDistribution):
    """Buckets of one width, without tails. The config gives them, so no file holds them."""

    def __init__(self, n_buckets: int, low: float, high: float) -> None:
        super().__init__(n_buckets)
        even = initial((n_buckets + 1,), lambda: torch.linspace(low, high, n_buckets + 1))
        self.register_buffer("borders", even, persistent=False)

    @property
    def bucket_means(self) -> Float[Tensor, " bucket"]:
        return (self.borders[:-1] + self.borders[1:]) / 2

    def bucket_of(self, target: Float[Tensor, "*row"]) -> Int[Tensor, "*row"]:
        """A target on a border is in the lower bucket, and one outside is in the nearest."""
        return torch.bucketize(target.to(self.borders).contiguous(), self.borders[1:-1])


class MeanOutput(nn.Module):
    """The mean of evenly spaced quantiles, or a single output. Neither has a temperature."""

    def forward(
        self, output: Float[Tensor, "*row output"], temperature: float = 1.0
    ) -> Float[Tensor, "*row"]:
        return output.mean(dim=-1)
