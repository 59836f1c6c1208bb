import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.sharding import PartitionSpec as P

import gradjax
from gradjax import interop
from tests.helpers import close, mesh_of, place

DEVICES = ["cpu"] + ["cuda"] * (torch.cuda.is_available() and jax.default_backend() == "gpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool, torch.complex64]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("copy", [True, False])
def test_round_trip_of_views(device, dtype, copy):
    base = torch.arange(24, device=device).reshape(4, 6).to(dtype)
    views = [base, base.T, base[1:, ::2], base[0].expand(3, 6), base[1, 1], base[:0], base.conj()]
    arrays = interop.from_torch({"views": views, "none": None}, copy=copy)
    for view, array, back in zip(
        views, arrays["views"], interop.to_torch(arrays, copy=copy)["views"], strict=True
    ):
        assert array.tolist() == view.tolist()
        assert (back.dtype, back.device) == (dtype, view.device)
        assert torch.equal(back, view)


def test_copies_unless_asked_not_to():
    tensor, array = torch.ones(64), jnp.ones(64)
    assert interop.from_torch(tensor, copy=False).unsafe_buffer_pointer() == tensor.data_ptr()
    assert interop.to_torch(array, copy=False).data_ptr() == array.unsafe_buffer_pointer()
    copied = interop.from_torch(tensor)
    tensor.zero_()
    interop.to_torch(array).zero_()
    assert copied.all() and array.all()


def test_other_arrays():
    assert interop.to_torch(place(jnp.arange(4), mesh_of(a=4), P("a"))).tolist() == [0, 1, 2, 3]
    assert interop.to_torch(np.ones(2)).dtype == torch.float64
    assert interop.to_torch(np.ones(2, jnp.bfloat16)).dtype == torch.bfloat16
    assert interop.to_torch(np.zeros(2, jax.dtypes.float0)) is None


def test_nothing_is_lost_unseen():
    double = {"w": torch.tensor([1 + 1e-12], dtype=torch.float64)}
    with pytest.raises(ValueError, match=r"'w' is torch\.float64.*jax_enable_x64"):
        interop.from_torch(double)
    with jax.enable_x64():
        assert interop.from_torch(double)["w"].item() == 1 + 1e-12
    assert interop.from_torch(torch.tensor(7)) == 7
    with pytest.raises(ValueError, match="int64"):
        interop.from_torch(torch.tensor(2**40))
    embedding = torch.nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="'weight' is sparse"):
        interop.grads_of(embedding)


def tied_and_frozen(device="cpu"):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)).to(device)
    module[1].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    module(torch.full((3,), 9.0, device=device)).sum().backward()
    return module


@pytest.mark.parametrize("device", DEVICES)
def test_transform_in_place(device):
    ours, theirs = tied_and_frozen(device), tied_and_frozen(device)
    assert set(interop.params_of(ours)) == {"0.weight", "0.bias", "1.bias"}
    tx, buffer = (
        optax.chain(gradjax.clip_by_global_norm(1.0, eps=1e-6), optax.trace(0.9)),
        ours[0].weight.grad,
    )
    state = interop.transform_grads_(ours, tx, tx.init(interop.params_of(ours)))
    close(
        gradjax.metrics(state)["grad_norm"],
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0).item(),
    )
    close(buffer.cpu(), theirs[0].weight.grad.cpu())
    assert interop.grads_of(ours)["0.bias"] is None


def test_assert_parity_names_the_first_difference_and_restores_the_module():
    module, calls = tied_and_frozen(), []

    def drifts(module):
        calls.append(None)
        if len(calls) > 3:
            module[1].bias.grad[1] *= 1.001

    with pytest.raises(
        AssertionError, match=r"step 3, in the leaf '1\.bias': 1 of 3 values.*0\.000999 relative"
    ):
        interop.assert_parity(optax.identity(), drifts, module)
    assert torch.equal(module[1].bias.grad, tied_and_frozen()[1].bias.grad)


@pytest.mark.parametrize(
    ("tx", "torch_fn"),
    [
        (optax.scale(np.nan), lambda m: None),
        (optax.identity(), lambda m: m[1].bias.grad.fill_(np.inf)),
        (optax.identity(), lambda m: m.zero_grad()),
        (
            gradjax.clip_by_global_norm(1.0),
            lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 1.0, 1),
        ),
    ],
)
def test_assert_parity_fails_when_it_should(tx, torch_fn):
    with pytest.raises(AssertionError, match="first difference"):
        interop.assert_parity(tx, torch_fn, tied_and_frozen())


def test_assert_parity_of_whole_optimizers():
    def check(weight_decay):
        module = tied_and_frozen()
        optimizer = torch.optim.AdamW(module.parameters(), 1e-2)
        interop.assert_parity(
            optax.adamw(1e-2, weight_decay=weight_decay),
            lambda _: optimizer.step(),
            module,
            compare="params",
            steps=20,
        )

    check(1e-2)
    with pytest.raises(AssertionError, match="step 0"):
        check(1e-4)


def test_assert_parity_never_passes_on_nothing():
    with pytest.raises(ValueError, match="nothing to compare"):
        interop.assert_parity(optax.identity(), print, tied_and_frozen(), grads=[])
    with pytest.raises(ValueError, match="grads has 'typo'"):
        interop.assert_parity(
            optax.identity(), print, tied_and_frozen(), grads=[{"typo": torch.ones(3)}]
        )


def test_assert_parity_warns_if_doing_nothing_would_pass_too():
    module = torch.nn.Linear(4, 3).bfloat16()
    torch.nn.init.ones_(module.weight)
    torch.nn.init.ones_(module.bias)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)
    with pytest.warns(UserWarning, match="an optimizer that does nothing would pass"):
        interop.assert_parity(
            optax.set_to_zero(), lambda _: optimizer.step(), module, compare="params", steps=3
        )


def test_a_torch_loss_reaches_the_wrappers_inside_multi_steps():
    module = torch.nn.Linear(1, 1)
    loss = 0 * module(torch.ones(1)).sum() + 3
    loss.backward()
    tx = optax.MultiSteps(gradjax.skip_spikes(optax.identity(), window=2), 1)
    state = tx.init(interop.params_of(module))
    for _ in range(3):
        state = interop.transform_grads_(module, tx, state, value=loss)
    close(gradjax.metrics(state)["loss_threshold"], 3)


def test_a_random_key_passes_through():
    key = jax.random.key(0)
    assert interop.to_torch({"key": key})["key"] is key
