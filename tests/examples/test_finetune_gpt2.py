"""The fine-tuning example, offline, on a tiny GPT-2 with random weights."""

import json
import shutil

import huggingface_hub.errors
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tokenizers
from flax import nnx
from safetensors.numpy import load_file, save_file

import finetune_gpt2
import gpt2
from tests.helpers import close, f64, identical, mesh_of, random_tree
from tests.processes import start

WIDTH = 16
HEADS = 2
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "slept"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model in the published layout, and paragraphs of uneven length."""
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": len(WORDS), "n_positions": 12, "n_embd": WIDTH, "n_layer": 1}
    config = {**sizes, "n_head": HEADS, "layer_norm_epsilon": 1e-5, "model_type": "gpt2"}
    (folder / "config.json").write_text(json.dumps(config))

    kernels = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (12, WIDTH)}
    for name, (inputs, outputs) in kernels.items():
        shapes[f"h.0.{name}.weight"] = (inputs * WIDTH, outputs * WIDTH)
        shapes[f"h.0.{name}.bias"] = (outputs * WIDTH,)
    for name in ["h.0.ln_1", "h.0.ln_2", "ln_f"]:
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    weights = random_tree(0, {f"transformer.{name}": s for name, s in shapes.items()}, scale=0.4)
    save_file(weights, folder / "model.safetensors")

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(folder / "tokenizer.json")
    paragraphs = [(WORDS * 4)[first:last] for last in range(10, 24) for first in range(8)]
    (folder / "text").write_text("\n\n".join(map(" ".join, paragraphs)))
    return folder


def flags(folder, tmp_path, *more):
    paths = ["--model", folder, "--text", folder / "text", "--log-dir", tmp_path / "logs"]
    sizes = ["--context", 12, "--rows", 8, "--learning-rate", 0.02, "--held-out-calls", 2]
    return list(map(str, [*paths, *sizes, *more]))


def gelu64(y):
    return y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))


def logits64(published, tokens, activation):
    """GPT-2's forward pass on one row."""
    weights = {name.removeprefix("transformer."): f64(value) for name, value in published.items()}

    def dense(name, x):
        return x @ weights[f"h.0.{name}.weight"] + weights[f"h.0.{name}.bias"]

    def normalized(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attended(query, key, value):
        scores = np.tril(np.exp(query @ key.T / np.sqrt(WIDTH / HEADS)))
        return scores / scores.sum(1, keepdims=True) @ value

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    parts = np.split(dense("attn.c_attn", normalized("h.0.ln_1", x)), 3 * HEADS, 1)
    x = x + dense("attn.c_proj", np.hstack([attended(*parts[h::HEADS]) for h in range(HEADS)]))
    y = dense("mlp.c_fc", normalized("h.0.ln_2", x))
    x = x + dense("mlp.c_proj", activation(y))
    return normalized("ln_f", x) @ weights["wte.weight"].T


def config_with(folder, tmp_path, **settings):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return gpt2.Config.read(path)


@pytest.mark.parametrize(
    ("settings", "activation"), [({}, gelu64), ({"activation_function": "tanh"}, np.tanh)]
)
def test_the_loaded_model_is_gpt2_and_padding_does_not_count(
    folder, tmp_path, settings, activation
):
    published = load_file(folder / "model.safetensors")
    model = gpt2.GPT2(config_with(folder, tmp_path, **settings), np.float32, 2, nnx.Rngs(0))
    gpt2.load_weights(model, published)
    rows = [[3, 1, 4, 1, 5, 2], [2, 7, 1]]
    losses = []
    for row in rows:
        logits = logits64(published, row[:-1], activation)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), row[1:]])
    batch = {
        "tokens": np.array([rows[0], [*rows[1], 0, 0, 0]]),
        "is_target": np.arange(5) < np.array([[5], [2]]),
    }
    close(nnx.jit(gpt2.next_token_loss)(model, batch), np.mean(losses))


def test_it_learns_logs_and_resumes_in_another_precision(folder, tmp_path, capsys):
    common = flags(folder, tmp_path, "--checkpoint-dir", tmp_path / "checkpoints")
    before, middle, _ = finetune_gpt2.main([*common, "--calls", "21"])
    _, after, history = finetune_gpt2.main([*common, "--calls", "80", "--precision", "bf16"])
    assert after < middle < before
    assert after < 0.5
    assert "Resuming after step 21" in capsys.readouterr().out
    # The first run stopped in the middle of a batch.
    assert [row["updated"] for row in history[20:23]] == [0, 1, 0]
    assert len({row["batch_size"] for row in history}) > 5
    logs = b"".join(path.read_bytes() for path in (tmp_path / "logs").iterdir())
    assert b"update_ratio/h/0/mlp/c_fc" in logs


def test_lora_trains_only_its_own_matrices(folder, tmp_path):
    before, after, history = finetune_gpt2.main(
        flags(folder, tmp_path, "--lora", 4, "--calls", 160)
    )
    assert after < 0.8 * before
    groups = [key for key in history[-1] if key.startswith("update_norm/")]
    assert len(groups) == 4
    assert all(group.endswith("/lora") for group in groups)


@pytest.mark.parametrize("name", [*finetune_gpt2.FILES, "text"])
@pytest.mark.parametrize("content", [None, b"\xff{"])
def test_a_bad_file_gets_one_line(folder, tmp_path, name, content):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).unlink()
    if content:
        (copy / name).write_bytes(content)
    with pytest.raises(SystemExit, match=r"^error: .*copy.*$"):
        finetune_gpt2.main(flags(copy, tmp_path))


def test_without_a_network_it_says_so_in_one_line(tmp_path):
    process = start("examples/finetune_gpt2.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    (line,) = process.communicate(timeout=200)[0].splitlines()
    assert line.startswith("error: distilbert/distilgpt2")
    assert "network" in line


def test_an_unknown_activation_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="activation_function 'mish'"):
        config_with(folder, tmp_path, activation_function="mish")


def test_a_tokenizer_that_was_saved_with_padding_and_truncation_does_neither(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tokenizer = tokenizers.Tokenizer.from_file(copy / "tokenizer.json")
    tokenizer.padding = tokenizers.Padding(length=9)
    tokenizer.truncation = tokenizers.Truncation(max_length=2)
    tokenizer.save(copy / "tokenizer.json")
    assert finetune_gpt2.read_model(copy)[2].encode("cat sat on").ids == [1, 2, 3]


def test_an_error_of_the_download_layer_gets_one_line(monkeypatch):
    def download(*args, **keywords):
        raise huggingface_hub.errors.XetDownloadError("The transfer broke off.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(SystemExit, match=r"^error: .*XetDownloadError.*$"):
        finetune_gpt2.model_folder("no/folder")


def test_master_weights_start_from_every_bit_of_the_published_weights(folder, tmp_path):
    config, published, _ = finetune_gpt2.read_model(folder)
    args = finetune_gpt2.parse(flags(folder, tmp_path, "--weights", "master"))
    run = finetune_gpt2.start(args, config, published, mesh_of(data=2))
    state = run.optimizer.opt_state
    remainder = optax.tree.get(nnx.as_pure(state), "remainders")["wte"]["embedding"]
    weight = np.asarray(run.model.wte.embedding[...])
    assert weight.dtype == jnp.bfloat16
    bits = weight.astype(np.float32).view(np.int32) + np.asarray(remainder)
    identical(bits.view(np.float32), published["transformer.wte.weight"])
