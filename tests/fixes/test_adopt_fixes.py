import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import gradjax
from tests.fixes.common import SGD, G, refused, state_of
from tests.helpers import close, once

MOMENTUM = optax.sgd(1.0, momentum=0.5)


def step(state):
    return state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))


def fresh(tx=MOMENTUM, **params):
    return state_of(tx, params or {"w": jnp.zeros(2)})


def continued(fresh, saved, **options):
    return step(gradjax.adopt(fresh, saved, **options)[0]).params


# From [3, 4] the steps are 1 and then 1.5.
SAVED = step(fresh(w=G))
NEXT = np.array([0.5, 1.5])


def test_adopt_gets_two_states_in_order_and_outside_jit():
    written = serialization.to_bytes(SAVED)
    restored = serialization.msgpack_restore(written)
    refused("msgpack_restore", continued, fresh(), written)
    refused(r"Call adopt\(fresh, saved\)", continued, restored, fresh())
    refused("Call it outside jit", jax.jit(continued), fresh(), restored)
    close(continued(fresh(), restored), {"w": NEXT})
    refused("go on with the fresh state itself", continued, fresh(), None)
    close(step(fresh()).params, {"w": -1})
    refused(r"Pass tx.init\(params\)", gradjax.adopt, MOMENTUM, SAVED)
    state, _ = gradjax.adopt(MOMENTUM.init(SAVED.params), SAVED.opt_state)
    close(MOMENTUM.update({"w": jnp.ones(2)}, state)[0], {"w": -1.5})


def test_a_dict_of_other_keys_is_opened_or_renamed():
    refused("Pass the part that fresh stands for", continued, fresh(), {"run": SAVED, "epoch": 1})
    close(continued(fresh(), SAVED), {"w": NEXT})
    own = {"model": SAVED.params, "optimizer": SAVED.opt_state}
    refused("'params', 'opt_state' and 'step'", continued, fresh(), own)
    renamed = {"params": own["model"], "opt_state": own["optimizer"], "step": 1}
    close(continued(fresh(), renamed), {"w": NEXT})


def test_other_wrappers_dtypes_and_a_new_loss_scale_are_adopted():
    half = jnp.ones(2, jnp.bfloat16)
    old = gradjax.stochastic_rounding(MOMENTUM, state_dtype=jnp.bfloat16)
    saved = once(old, half, half)[1]
    for new in (gradjax.stochastic_rounding(MOMENTUM), gradjax.skip_spikes(old)):
        refused(r"gradjax.adopt\(fresh_state, saved_state\)", new.update, half, saved, half)
        close(new.update(half, gradjax.adopt(new.init(half), saved)[0], half)[0], -1.5)
    refused("a fresh state with loss_scale=", gradjax.reset_guard, SAVED, scale=8.0)
    scaled = state_of(MOMENTUM, {"w": G}, loss_scale=gradjax.dynamic_loss_scale())
    state = step(gradjax.reset_guard(gradjax.adopt(scaled, SAVED)[0], scale=8.0))
    close((state.params["w"], state.loss_scale.scale), (NEXT, 8))


def test_a_renamed_layer_is_converted_by_moving_values():
    def renamed(saved, fresh):
        return {"v": saved["w"]}

    new = fresh(v=jnp.zeros(2))
    refused("pass convert=", continued, new, SAVED)
    refused("must be a function", continued, new, SAVED, convert={"w": "v"})
    refused("paths and shapes of its second", continued, new, SAVED, convert=lambda old, _: old)
    refused("return values of the first", continued, new, SAVED, convert=lambda _, new: new)
    refused("real arrays", continued, jax.eval_shape(lambda: new), SAVED, convert=renamed)
    refused("Adopt each on its own", gradjax.adopt, [new, new], [SAVED, SAVED], convert=renamed)
    refused("keys 'params' and 'opt_state'", continued, new, SAVED.opt_state, convert=renamed)
    for saved in (SAVED, {"params": SAVED.params, "opt_state": SAVED.opt_state}):
        close(continued(new, saved, convert=renamed), {"v": NEXT})


def test_indices_are_worked_out_beforehand_and_adopt_casts():
    def converted(move, new):
        return continued(new, SAVED, convert=lambda saved, _: {"w": move(saved["w"])})["w"]

    refused("Work out any indices beforehand", converted, lambda w: w[jnp.argsort(-w)], fresh())
    order = np.argsort(-SAVED.params["w"])
    close(converted(lambda w: w[order], fresh()), NEXT[::-1])
    narrow = fresh(w=jnp.zeros(2, jnp.bfloat16))
    refused("adopt itself casts", converted, lambda w: w.astype(jnp.bfloat16), narrow)
    close(converted(lambda w: w, narrow), NEXT)


def test_a_grown_array_is_filled_from_the_fresh_tree_or_starts_again():
    def filled(saved, fresh):
        return {"w": jnp.append(saved["w"], 7.0)}

    def grown(saved, fresh):
        return {"w": jnp.append(saved["w"], fresh["w"][2:])}

    new = fresh(w=jnp.full(3, 7.0))
    refused("pass convert=.*list a prefix", continued, new, SAVED)
    refused("from its second argument", continued, new, SAVED, convert=filled)
    close(continued(new, SAVED, convert=grown), {"w": [*NEXT, 6]})
    close(continued(new, SAVED, allow_dropped=["params/w"]), {"w": 6})


def test_a_wider_dtype_or_master_weights_hold_large_moments():
    def momentum(new):
        return optax.tree.get(gradjax.adopt(new, saved)[0], "trace")

    saved = once(MOMENTUM, 1e5 * G)[1]
    half = jnp.zeros(2, jnp.float16)
    refused("a wider dtype. .* gradjax.master_weights", momentum, MOMENTUM.init(half))
    for new in (MOMENTUM.init(G), gradjax.master_weights(MOMENTUM).init(half)):
        close(momentum(new), [3e5, 4e5])


def test_what_has_no_place_is_given_up():
    refused("list prefixes .* or pass allow_dropped=True", continued, fresh(SGD), SAVED)
    for allowed in (True, ["opt_state/0"]):
        close(continued(fresh(SGD), SAVED, allow_dropped=allowed), {"w": [1, 2]})
    open_batch = step(fresh(gradjax.accumulate(SGD, 2), w=G))
    refused("only under accumulate .* allow_dropped=True", continued, fresh(SGD), open_batch)
    close(continued(fresh(SGD), open_batch, allow_dropped=True), {"w": [2, 3]})
    close(continued(fresh(gradjax.accumulate(SGD, 2)), open_batch), {"w": [2, 3]})


def test_what_starts_afresh_needs_real_arrays():
    new = fresh(optax.chain(gradjax.clip_by_global_norm(9.0), MOMENTUM))
    refused("Pass a state with real arrays", continued, jax.eval_shape(lambda: new), SAVED)
    close(continued(new, SAVED), {"w": NEXT})


def test_adams_of_different_ages_keep_their_labels():
    def split(second):
        return optax.partition({"old": optax.adam(1.0), "new": second}, {"v": "new", "w": "old"})

    saved = step(fresh(split(optax.set_to_zero()), v=G, w=G))
    both = fresh(split(optax.adam(1.0)), v=G, w=G)
    saved = step(gradjax.adopt(both, saved)[0])
    refused("Keep them under separate labels", continued, fresh(optax.adam(1.0), v=G, w=G), saved)
    close(continued(both, saved), {"v": G - 2, "w": G - 3}, atol=1e-4)


def test_another_b1_starts_on_the_evaluated_weights():
    saved = step(step(fresh(optax.contrib.schedule_free_sgd(1.0, b1=0.9), w=G)))
    tx = optax.contrib.schedule_free_sgd(1.0, b1=0.5)
    refused("schedule_free_eval_params", continued, fresh(tx), saved)
    weights = optax.contrib.schedule_free_eval_params(saved.opt_state, saved.params)
    # Those are the mean of the iterates G - 1 and G - 2.
    close(step(state_of(tx, weights)).params, {"w": G - 1.5 - 1})
