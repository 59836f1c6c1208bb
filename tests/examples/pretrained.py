"""The fine-tuning example on the real distilgpt2. `make test-pretrained` runs it."""

import jax
import numpy as np
import optax
from flax import nnx
from safetensors.numpy import load_file
from scipy.special import softmax
from tokenizers import Tokenizer

import finetune_gpt2
import gpt2
import gradjax
from tests.activations.by_hand import figures_of
from tests.helpers import close, f64, identical, mesh_of

ENGLISH = (
    "The town lies on the north bank of the river, about ten miles from the sea. For most of its "
    "history it was a small market town, but it grew quickly after the railway arrived in the "
    "middle of the nineteenth century. Today many of the people who live there work in the city."
)
# The loss of GPT2LMHeadModel in transformers 5.27.1 for the same text: a perplexity of 15.
TORCH_LOSS = 2.73226


def test_the_loss_on_english_is_that_of_torch():
    folder = finetune_gpt2.model_folder("distilbert/distilgpt2")
    model = gpt2.GPT2(gpt2.Config.read(folder / "config.json"), np.float32, 0, nnx.Rngs(0))
    gpt2.load_weights(model, load_file(folder / "model.safetensors"))
    tokens = np.array(
        [Tokenizer.from_file(folder / "tokenizer.json").compile().encode(ENGLISH).ids]
    )
    batch = {"tokens": tokens, "is_target": np.ones_like(tokens[:, 1:], bool)}
    close(nnx.jit(gpt2.next_token_loss)(model, batch), TORCH_LOSS, 1e-4)


def test_fine_tuning_in_fp16_lowers_the_held_out_loss(tmp_path):
    flags = ["--calls", "12", "--held-out-calls", "4", "--log-dir", str(tmp_path)]
    before, after, history = finetune_gpt2.main(flags)
    assert after < before - 0.1
    assert any(key.startswith("headroom/") for key in history[0])
    assert gradjax.findings(gradjax.dynamic_loss_scale(), history=history) == []


def test_supervise_leaves_the_fine_tuning_alone():
    def train(wrap):
        run = finetune_gpt2.start(args, config, weights, mesh)
        run.optimizer = nnx.Optimizer(run.model, tx, wrt=nnx.LoRAParam)
        step = wrap(train_step)
        for call in range(8):
            step(run, jax.tree.map(lambda leaf, call=call: leaf[2 * call : 2 * call + 2], rows))
        return step, jax.device_get(nnx.state(run.model, nnx.LoRAParam))

    @nnx.jit
    def train_step(run, batch):
        loss, grads, stats = grad_fn(run.model, batch, state=run.optimizer)
        gradjax.nnx.apply_gradients(run.model, run.optimizer, grads, stats=stats)
        return loss

    def probe(run, batch):
        return stats(run.model, batch, state=run.optimizer)

    args = finetune_gpt2.parse(["--lora", "8", "--precision", "fp32"])
    config, weights, tokenizer = finetune_gpt2.read_model(finetune_gpt2.model_folder(args.model))
    rows, _ = finetune_gpt2.read_rows(args, tokenizer)
    mesh = mesh_of(data=1)
    tx = gradjax.skip_nonfinite(optax.chain(optax.adamw(1e-3), gradjax.rate_factor()))
    grad_fn = gradjax.nnx.value_and_grad(gpt2.next_token_loss, wrt=nnx.LoRAParam)
    stats = gradjax.nnx.activation_stats(gpt2.next_token_loss, backward=False)
    step, trained = train(lambda step: gradjax.supervise(step, probe, every=2))
    assert len(step.history) == 4
    assert step.incidents == []
    identical(trained, train(lambda step: step)[1])


def test_the_activations_are_those_of_a_forward_pass_by_hand():
    folder = finetune_gpt2.model_folder("distilbert/distilgpt2")
    model = gpt2.GPT2(gpt2.Config.read(folder / "config.json"), np.float32, 0, nnx.Rngs(0))
    published = load_file(folder / "model.safetensors")
    gpt2.load_weights(model, published)
    tokens = np.array(Tokenizer.from_file(folder / "tokenizer.json").compile().encode(ENGLISH).ids)
    batch = {"tokens": tokens[None], "is_target": np.ones((1, len(tokens) - 1), bool)}
    found = gradjax.nnx.activation_stats(gpt2.next_token_loss)(model, batch, state=None)

    def weight(name):
        return f64(published[f"transformer.{name}"])

    def normed(x, name):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * weight(f"{name}.weight") + weight(f"{name}.bias")

    def dense(x, name):
        product = x @ weight(f"{name}.weight")
        path = f"{name.replace('.', '/')}/kernel"
        expected.update(figures_of(path, [product]))
        return product + weight(f"{name}.bias")

    expected = {}
    x = weight("wte.weight")[tokens[:-1]] + weight("wpe.weight")[: len(tokens) - 1]
    for layer in range(6):
        fused = dense(normed(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, k, v = fused.reshape(len(x), 3, 12, 64).transpose(1, 2, 0, 3)
        logits = np.where(np.tri(len(x), dtype=bool), q @ k.mT / 8, -np.inf)
        expected[f"attention_logit/h/{layer}/attn/c_attn/kernel"] = logits.max()
        mixed = (softmax(logits, axis=-1) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + dense(mixed, f"h.{layer}.attn.c_proj")
        hidden = dense(normed(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        hidden *= (1 + np.tanh(np.sqrt(2 / np.pi) * (hidden + 0.044715 * hidden**3))) / 2
        x = x + dense(hidden, f"h.{layer}.mlp.c_proj")
    close({key: found[key] for key in expected}, expected, 1e-3)
