import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import gradjax
from tests.helpers import close, f64, mesh_of, place, random_tree

W, X = random_tree(0, [(4,), (8, 4)])


def loss_fn(w, x, strength):
    output = (x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32)
    return {"prior": strength * jnp.sum(w**2), "fit": 1e-8 * jnp.mean(output), "off": 0.0}


def expected():
    fit, prior = 1e-8 * f64(X).mean(0), 6 * f64(W)
    norms = {"fit": np.linalg.norm(fit), "off": 0, "prior": np.linalg.norm(prior)}
    cosines = {
        "fit/off": 0,
        "fit/prior": fit @ prior / norms["fit"] / norms["prior"],
        "off/prior": 0,
    }
    return {f"term_norm/{k}": x for k, x in norms.items()} | {
        f"term_cosine/{k}": x for k, x in cosines.items()
    }


@pytest.mark.parametrize("explicit", [None, False])
def test_norms_and_cosines_under_a_loss_scale(explicit):
    w = W if explicit is None else place(W, mesh_of(explicit, a=2), P("a"))
    norms = jax.jit(gradjax.term_norms(loss_fn))
    close(norms(w, X, 3.0, state=gradjax.static_loss_scale(2.0**24)), expected(), 2e-3)


def test_an_nnx_model_stays_as_it_is_and_all_terms_get_the_same_noise():
    model = nnx.Dict(w=nnx.Param(W), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def terms(model, x, rng):
        loss = jnp.sum(model.dropout(x * model.w[...]) * jax.random.normal(rng, x.shape))
        return {"a": loss, "b": -2 * loss}

    figures = gradjax.nnx.term_norms(terms)(model, X, state=None, rng=jax.random.key(0))
    close((figures["term_norm/b"] / figures["term_norm/a"], figures["term_cosine/a/b"]), (2, -1))
    assert model.dropout.rngs.count[...] == 0


@pytest.mark.parametrize(
    ("terms", "message"),
    [(jnp.dot, "must return a dict"), (lambda w, x: {"fit": w}, "'fit' is no")],
)
def test_what_is_no_dict_of_scalars_is_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        gradjax.term_norms(terms)(W, W, state=None)
