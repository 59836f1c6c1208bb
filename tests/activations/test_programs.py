"""`activation_stats` on plain JAX: control flow, precision, meshes and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import gradjax
from tests.activations.by_hand import agree, expected_figures, figures_of, untapped
from tests.helpers import close, f64, mesh_of, on_devices, place, random_tree

SHAPES = {"table": (7, 4), "q": (3, 4, 4), "k": (3, 4, 4), "v": (3, 4, 4)}
PARAMS = jax.tree.map(jnp.asarray, random_tree(0, SHAPES, scale=0.7))
TOKENS = np.random.default_rng(0).integers(7, size=(4, 5))
MASK = np.tri(5, dtype=bool)
SOFTMAXES = {
    "-inf": lambda x: jax.nn.softmax(jnp.where(MASK, x, -jnp.inf)),
    "a constant": lambda x: jax.nn.softmax(x + -1e9 * ~MASK),
    "where=": lambda x: jax.nn.softmax(x, where=MASK),
    "transposed": lambda x: jax.nn.softmax(jnp.where(MASK, x, -1e9).mT, axis=-2).mT,
    "log_softmax": lambda x: jnp.exp(jax.nn.log_softmax(jnp.where(MASK, x, -1e9))),
}


def stats(loss_fn, params=PARAMS, batch=TOKENS, state=None, **options):
    return gradjax.activation_stats(loss_fn, **options)(params, batch, state=state)


def block(x, weights, tap=untapped, softmax=SOFTMAXES["-inf"], layer=""):
    q, k, v = (tap(f"{name}{layer}", x @ weights[name]) for name in "qkv")
    logits = tap(f"k{layer}", jnp.einsum("bqd,bkd->bqk", q, k) / 2, MASK)
    return jnp.tanh(x + softmax(logits) @ v)


def with_tied_head(layers, params, tokens, tap=untapped):
    x = layers(tap("table", params["table"][tokens]), {name: params[name] for name in "qkv"})
    return jnp.mean(jnp.sin(tap("table", x @ params["table"].T)))


@functools.cache
def of_three_layers(suffixes=("/0", "/1", "/2"), backward=True):
    def loss_fn(tap):
        def layers(x, stacks):
            for index, suffix in enumerate(suffixes):
                x = block(x, {name: stacks[name][index] for name in stacks}, tap, layer=suffix)
            return x

        return with_tied_head(layers, PARAMS, TOKENS, tap)

    return expected_figures(loss_fn, backward)


def scanned(step=block, **options):
    def layers(x, stacks):
        return lax.scan(lambda x, weights: (step(x, weights), None), x, stacks, **options)[0]

    return functools.partial(with_tied_head, layers)


@pytest.mark.parametrize("name", SOFTMAXES)
def test_each_way_to_write_a_masked_softmax(name):
    agree(stats(scanned(functools.partial(block, softmax=SOFTMAXES[name]))), of_three_layers())


def in_a_branch(x, weights):
    return lax.cond(x.sum() < 1e9, block, lambda x, weights: x @ weights["q"], x, weights)


@pytest.mark.parametrize("step", [jax.checkpoint(block), jax.jit(block), in_a_branch])
@pytest.mark.parametrize("backward", [True, False])
def test_through_remat_jit_and_cond(step, backward):
    agree(stats(scanned(step, unroll=2), backward=backward), of_three_layers(backward=backward))


def test_nested_scans_number_the_layers_twice():
    def layers(x, stacks):
        def inner(x, group):
            return lax.scan(lambda x, weights: (block(x, weights), None), x, group)[0], None

        return lax.scan(inner, x, jax.tree.map(lambda stack: stack[None], stacks))[0]

    agree(
        stats(functools.partial(with_tied_head, layers)), of_three_layers(("/0/0", "/0/1", "/0/2"))
    )


def test_layers_that_a_loop_picks_by_index_get_one_figure():
    def layers(x, stacks):
        x = block(x, {name: stack[0] for name, stack in stacks.items()})
        rest = {name: stack[1:] for name, stack in stacks.items()}
        return lax.scan(lambda x, weights: (block(x, weights), None), x, rest)[0]

    agree(stats(functools.partial(with_tied_head, layers)), of_three_layers(("", "", "")))


def test_a_recurrent_weight_gets_one_figure_over_all_steps():
    params, xs = random_tree(1, [{"in": (3, 4), "recurrent": (4, 4)}, (5, 2, 3)])

    def cell(params, h, x, tap=untapped):
        return jnp.tanh(tap("in", x @ params["in"]) + tap("recurrent", h @ params["recurrent"]))

    def loss_fn(params, xs):
        return lax.scan(lambda h, x: (cell(params, h, x), None), jnp.zeros((2, 4)), xs)[0].sum()

    def by_hand(tap):
        return functools.reduce(lambda h, x: cell(params, h, x, tap), xs, jnp.zeros((2, 4))).sum()

    agree(stats(loss_fn, params, xs), expected_figures(by_hand))


@pytest.mark.parametrize("how", ["vmap", "ragged_dot", "gathered"])
def test_experts(how):
    experts, x = random_tree(2, [(2, 3, 4), (6, 3)])

    def product(experts, x):
        if how == "vmap":
            return jax.vmap(jnp.matmul)(x.reshape(2, 3, 3), experts)
        if how == "gathered":
            return jnp.einsum("ti,tio->to", x, jnp.asarray(experts)[jnp.int32(x[:, 0] > 0)])
        return lax.ragged_dot(x, experts, jnp.array([2, 4]))

    found = stats(lambda params, x: jnp.sin(product(params["w"], x)).sum(), {"w": experts}, x)
    agree(found, expected_figures(lambda tap: jnp.sin(tap("w", product(experts, x))).sum()))


def test_a_custom_derivative_is_kept():
    @jax.custom_vjp
    def reversed_product(x, w):
        return x @ w

    reversed_product.defvjp(lambda x, w: (x @ w, w), lambda w, slope: (-9 * slope @ w.T, None))
    hidden = jax.custom_jvp(lambda x, w: jnp.tanh(x @ w))
    hidden.defjvp(lambda primals, tangents: (hidden(*primals), 2 * tangents[0]))
    params, x = random_tree(3, [dict.fromkeys("abc", (3, 3)), (2, 3)])
    found = stats(
        lambda p, x: hidden(reversed_product(x @ p["a"], p["b"]), p["c"]).sum(), params, x
    )
    a = f64(x) @ params["a"]
    expected = figures_of("a", [a]) | figures_of("b", [a @ params["b"]])
    expected |= figures_of("c", [a @ params["b"] @ params["c"]])
    expected |= figures_of("b", [2.0], "activation_grad")
    expected |= figures_of("a", [-18 * np.ones((2, 3)) @ params["b"].T], "activation_grad")
    agree(found, expected)


def test_what_cannot_be_measured_gets_no_key():
    def loss_fn(p, x):
        x = x @ p["seen"] @ p["in_while"] @ jnp.concatenate([p["left"], p["right"]], axis=1)
        x = lax.while_loop(lambda x: x.sum() > 1e9, lambda x: x @ p["in_while"], x)
        # These are no attention: a pooled similarity, a softmax over classes, and one whose
        # temperature comes after the maximum.
        pairs = (x @ p["seen"]) @ (x @ p["seen"]).T
        late = jnp.exp(3 * (pairs - pairs.max(-1, keepdims=True)))
        return pairs.max(-1).sum() + late.sum() + jax.nn.softmax(x @ p["seen"])[0, 0]

    params = random_tree(4, {"seen": (2, 2), "in_while": (2, 2), "left": (2, 1), "right": (2, 1)})
    found = stats(loss_fn, params, jnp.ones((3, 2)), backward=False)
    assert sorted(found) == ["activation_max/seen", "activation_rms/seen"]


def test_a_weight_that_is_rescaled_or_merged_with_lora_keeps_its_name():
    params, x = random_tree(5, [{"w": (4, 4), "a": (4, 1), "b": (1, 4), "scale": (4,)}, (3, 4)])

    def merged(p):
        return p["scale"] * (p["w"] / jnp.linalg.norm(p["w"] @ jnp.ones(4)) + p["a"] @ p["b"])

    found = stats(lambda p, x: (x @ merged(p)).sum(), params, x, backward=False)
    agree(found, figures_of("w", [x @ merged(params)]))


@pytest.mark.parametrize(
    ("scale", "slope", "headroom"),
    [(2.0**15, 1e-9, 65504 / 64), (2.0**15, 1, 65504 / 2**15), (1, 1e-9, 65504 / 64)],
)
def test_fp16_under_a_loss_scale(scale, slope, headroom):
    def loss_fn(params, x):
        return slope * jnp.float32(x @ params["w"].astype(x.dtype)).sum()

    x = jnp.full((2, 1), -64, jnp.float16)
    found = stats(loss_fn, {"w": jnp.ones((1, 1))}, x, gradjax.static_loss_scale(scale))
    close(found["headroom/w"], headroom)
    close(found["activation_grad_max/w"], slope if scale > 1 else 0, 2e-3)


def test_an_overflow_in_fp16_has_no_headroom_and_bf16_has_no_key():
    def figures(dtype):
        x = jnp.full((1, 1), 300, dtype)
        return stats(lambda params, x: jnp.float32(x @ params["w"]).sum(), {"w": x}, x)

    assert figures(jnp.float16)["headroom/w"] == 0
    assert "headroom/w" not in figures(jnp.bfloat16)


@pytest.mark.parametrize("explicit", [False, True])
def test_no_activation_is_gathered_on_a_mesh(explicit):
    def loss_fn(params, tokens):
        return scanned()({**params, "table": Table(params["table"])}, tokens)

    class Table:
        """On an Explicit axis, a lookup has to say how its result is split."""

        def __init__(self, table):
            self.rows, self.T = table.at, table.T

        def __getitem__(self, tokens):
            return self.rows[tokens].get(out_sharding=P("data") if explicit else None)

    mesh = mesh_of(explicit, data=4)
    arguments = place((PARAMS, TOKENS), mesh, (P(), P("data")))
    with jax.set_mesh(mesh):
        program = jax.jit(functools.partial(stats, loss_fn)).lower(*arguments).compile()
        agree(program(*arguments), of_three_layers())
        agree(stats(loss_fn, *arguments), of_three_layers())
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_inside_a_map_the_figures_are_those_of_all_devices(mode):
    found = on_devices(mode, lambda tokens: stats(scanned(), batch=tokens))(TOKENS.reshape(2, 2, 5))
    agree({key: values[1] for key, values in jax.device_get(found).items()}, of_three_layers())


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_shard_map_inside_the_loss(check_vma):
    loss_fn = jax.shard_map(
        lambda params, tokens: lax.pmean(scanned()(params, tokens), "data"),
        mesh=mesh_of(data=2, model=2),
        in_specs=(P(), P("data")),
        out_specs=P(),
        check_vma=check_vma,
    )
    found = stats(loss_fn)
    agree(found, of_three_layers(backward="activation_grad_max/table" in found))
    assert not check_vma or "activation_grad_max/table" in found


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_product_that_devices_share_is_measured_after_their_sum(check_vma):
    params, x = random_tree(6, [{"up": (3, 4), "down": (4, 3)}, (2, 3)])

    def loss_fn(params, x, tap=untapped, total=lambda x: lax.psum(x, "model")):
        hidden = jnp.tanh(tap("up", x @ params["up"]))
        return jnp.sin(tap("down", total(hidden @ params["down"]))).sum()

    mapped = jax.shard_map(
        functools.partial(stats, loss_fn),
        mesh=mesh_of(model=2),
        in_specs=({"up": P(None, "model"), "down": P("model")}, P()),
        out_specs=P(),
        check_vma=check_vma,
    )
    expected = expected_figures(lambda tap: loss_fn(params, x, tap, lambda x: x), check_vma)
    agree(jax.jit(mapped)(params, x), expected)


def test_each_member_of_a_vmap_has_its_own_figures():
    figures = jax.vmap(lambda w: stats(lambda p, x: (x @ p["w"]).sum(), {"w": w}, jnp.ones((1, 1))))
    close(figures(jnp.array([[2.0], [-3.0]]))["activation_max/w"], [2, 3])


def test_a_normalizing_layer_acts_on_the_gradient():
    def loss_fn(params, x, normalizers):
        return 1000 * gradjax.normalize_gradient(x @ params["w"], normalizers, decay=0.0).mean()

    figures = gradjax.activation_stats(loss_fn)(
        {"w": jnp.ones((1, 1))},
        jnp.ones((4, 1)),
        state=gradjax.static_loss_scale(8),
        normalizers=gradjax.init_normalizer(),
    )
    close(figures["activation_grad_max/w"], 1 / 4)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda params, x: float(params["table"].sum()), "must trace loss_fn"),
        (lambda params, x: PARAMS["table"][x].sum(), "do not close over"),
        (lambda params, x: (params["table"][x].sum(), 1), "has_aux=True"),
    ],
)
def test_errors(loss_fn, message):
    with pytest.raises(ValueError, match=message):
        stats(loss_fn)
