import os

import jax
import optax
import pytest

import gradjax
from tests.fixes.common import G, refused
from tests.helpers import close

if not os.environ.get("GRADJAX_REQUIRE_TORCH"):
    pytest.importorskip("torch")

import torch


def test_tensors_cross_dense_in_32_bits_and_outside_jit():
    refused("Call to_torch outside jit", jax.jit(gradjax.interop.to_torch), G)
    tensor = gradjax.interop.to_torch(G)
    assert tensor.tolist() == [3, 4]
    refused(r"\.to_dense\(\)", gradjax.interop.from_torch, tensor.to_sparse())
    close(gradjax.interop.from_torch(tensor.to_sparse().to_dense()), G)
    refused(r"\.to\(torch.float32\)", gradjax.interop.from_torch, tensor.double())
    close(gradjax.interop.from_torch(tensor.double().to(torch.float32)), G)


def test_a_large_integer_crosses_in_64_bits():
    refused(r"'jax_enable_x64', True\)\.$", gradjax.interop.from_torch, torch.tensor(2**40))
    with jax.enable_x64(True):
        assert gradjax.interop.from_torch(torch.tensor(2**40)) == 2**40
    refused("Load its values first", gradjax.interop.from_torch, torch.empty(1, device="meta"))


def test_an_embedding_is_built_dense():
    def gradient(sparse):
        embedding = torch.nn.Embedding(2, 1, sparse=sparse)
        embedding(torch.tensor([1])).sum().backward()
        return gradjax.interop.grads_of(embedding)["weight"]

    refused("sparse=False", gradient, True)
    close(gradient(False), [[0], [1]])


def test_a_scaler_gives_its_state_dict():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    refused(r"scaler.state_dict\(\)", gradjax.interop.loss_scale_from_torch, scaler)
    close(gradjax.interop.loss_scale_from_torch(scaler.state_dict()).scale, 8)


def test_parity_gets_something_to_compare():
    def compare(grads):
        gradjax.interop.assert_parity(optax.scale(2.0), print, module, grads=grads)

    module = torch.nn.Linear(1, 1, bias=False)
    refused("at least one step of grads", compare, [])
    with pytest.raises(AssertionError, match="gradjax has 6 and torch has 3"):
        compare([{"weight": torch.tensor([[3.0]])}])
