"""The kernels for AMD processors against torch's own. They run on any x86 processor."""

import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, noise_like, on_cores

from hooked_tabular import influence
from hooked_tabular.components import avx512, kernels

pytestmark = pytest.mark.skipif(
    not (find_spec("onnxruntime") and torch.backends.mkldnn.is_available()), reason="needs x86"
)


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(avx512, "is_faster", lambda: True)
    for name in ("LEAST_PRODUCT", "LEAST_ATTENTION", "LEAST_HEAD_WITH_GRADIENT"):
        monkeypatch.setattr(kernels, name, 1)


def heads(*shape, n_keys=None):
    keys = (*shape[:2], n_keys or shape[2], shape[3])
    return [noise_like(torch.empty(size), seed) for seed, size in enumerate((shape, keys, keys))]


def with_gradients(function, *tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = function(*tensors)
    above = noise_like(out.float(), 7).to(out)
    return out, *torch.autograd.grad(out, tensors, above)


def ours(q, k, v):
    return avx512.Attention.apply(q, k, v, 0.3)


def plain(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.3)


def test_every_family_s_output_and_gradients(model, table, monkeypatch):
    def results():
        output = model(model.encode(table), grad=True)
        weights = list(model.parameters())
        slopes = torch.autograd.grad(output.square().mean(), weights, materialize_grads=True)
        rows = influence.rows(model, table, progress=False)
        return model(table), output, rows, *slopes

    with (
        patch.object(avx512.Attention, "backward", wraps=avx512.Attention.backward) as attention,
        patch.object(avx512.Product, "backward", wraps=avx512.Product.backward) as product,
    ):
        found = results()
    assert attention.called
    assert product.called
    monkeypatch.setattr(avx512, "is_faster", lambda: False)
    for actual, expected in zip(found, results(), strict=True):
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("offset", [0, -40, 40])
def test_scores_of_any_size_are_as_accurate_as_in_torch(offset):
    """The heads range from flat to far beyond what an exponential can hold in float32."""
    q, k, v = heads(2, 12, 600, 16)
    q, k = q * torch.logspace(-2, 2, 12)[:, None, None], k + offset
    exact = with_gradients(plain, q.double(), k.double(), v.double())
    errors = (
        [
            (x - right).square().mean(dim=(0, 2, 3)).sqrt()
            for x, right in zip(one, exact, strict=True)
        ]
        for one in (with_gradients(ours, q, k, v), with_gradients(plain, q, k, v))
    )
    for own, theirs in zip(*errors, strict=True):
        assert (own <= 3 * theirs + 1e-7).all()


@pytest.mark.parametrize("shape", [(1, 1, 50, 8), (5, 2, 50, 17), (2, 7, 1, 3), (1, 3, 50, 1)])
@pytest.mark.parametrize("n_keys", [1, 31])
@pytest.mark.parametrize("most_scores", [100, 2**26])
def test_attention_in_parts(shape, n_keys, most_scores, monkeypatch):
    monkeypatch.setattr(avx512, "MOST_SCORES", most_scores)
    monkeypatch.setattr(avx512, "LEAST_SHARED", 1)
    monkeypatch.setattr(avx512, "SCORES_IN_CACHE", 200)
    tensors = heads(*shape, n_keys=n_keys)
    with on_cores(3):
        found = with_gradients(ours, *tensors)
    for actual, expected in zip(found, with_gradients(plain, *tensors), strict=True):
        assert_same(actual, expected, 1e-5)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(which, value):
    tensors = heads(1, 2, 40, 16)
    tensors[which][0, 0, 3] = value
    for actual, expected in zip(
        with_gradients(ours, *tensors), with_gradients(plain, *tensors), strict=True
    ):
        assert actual.isfinite().equal(expected.isfinite())
    assert not ours(*tensors).isfinite().all()


@pytest.mark.parametrize("sizes", [(6, 5, 4), (1, 5, 4), (6, 1, 4), (6, 5, 1)])
def test_a_product_s_first_and_second_gradients(sizes):
    n, d_in, d_out = sizes
    tensors = [noise_like(torch.empty(size)) for size in ((n, d_in), (d_in, d_out), (d_out,))]

    def slope(linear, x, weight, bias):
        out = linear(x, weight, bias)
        total = out.sin().sum() + 0 * out.sum()
        slopes = torch.autograd.grad(total, (x, weight, bias), create_graph=True)
        return torch.cat([one.flatten() for one in slopes])

    found = with_gradients(lambda *xs: slope(kernels.linear, *xs), *tensors)
    right = with_gradients(lambda *xs: slope(lambda x, w, b: x @ w + b, *xs), *tensors)
    for actual, expected in zip(found, right, strict=True):
        assert_same(actual, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_s_transforms_still_work():
    q, k, v = (x.transpose(1, 2)[:, :, None] for x in heads(1, 2, 5, 4))
    weight = noise_like(torch.empty(4, 3))

    def attend(q):
        return kernels.linear(kernels.fused_attention(q, k, v, kernels.ROW_AXIS), weight)

    expected = torch.autograd.functional.jacobian(attend, q)
    assert_same(torch.func.jacrev(attend)(q), expected, 1e-5)
    assert_same(torch.autograd.functional.jacobian(attend, q, vectorize=True), expected, 1e-5)


def test_bfloat16_stays_bfloat16():
    tensors = [x.transpose(1, 2)[:, :, None].bfloat16() for x in heads(1, 2, 50, 16)]
    z = kernels.fused_attention(*tensors, kernels.ROW_AXIS)
    exact = kernels.fused_attention(*(x.double() for x in tensors), kernels.ROW_AXIS)
    torch.testing.assert_close(z, exact.bfloat16())


def test_telemetry_is_off_before_onnx_runtime_loads():
    program = """
import os, sys, torch
from hooked_tabular.components import avx512

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"])  # if it is missing, the import stops here

sys.addaudithook(watch)
avx512.Attention.apply(*torch.ones(3, 1, 1, 2, 4), 1.0)
"""
    env = {name: x for name, x in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).split() == [b"1"]
