"""Runs a Llama, written here in JAX, with an export's layouts and on one device; and a function likewise."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from spmd.export.jax import Layouts

jax.config.update("jax_enable_x64", True)
config_path, model_path, function_path = sys.argv[1:]
with open(config_path) as first, open(model_path) as second:
    config, planned = json.load(first), json.load(second)
HEAD = config["hidden_size"] // config["num_attention_heads"]


def llama_loss(params, ids, place):
    def module(name, x, compute):
        weight = place(params[f"{name}.weight"], f"{name}:weight")
        return place(compute(place(x, f"{name}:input"), weight), f"{name}:output")

    def linear(name, x):
        return module(name, x, lambda x, w: x @ w.T)

    def norm(name, x):
        return module(name, x, lambda x, w: w * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))

    def rotated(x):
        angles = (jnp.arange(x.shape[1])[:, None] * 1e4 ** (-jnp.arange(0, HEAD, 2) / HEAD))[:, None]
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate(
            [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
        )

    x = module("model.embed_tokens", ids, lambda ids, table: table[ids])
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        normal = norm(f"{at}.input_layernorm", x)
        q, k, v = (linear(f"{at}.self_attn.{n}_proj", normal).reshape(*ids.shape, -1, HEAD) for n in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear(f"{at}.self_attn.o_proj", mixed.reshape(x.shape))
        normal = norm(f"{at}.post_attention_layernorm", x)
        wide = jax.nn.silu(linear(f"{at}.mlp.gate_proj", normal)) * linear(f"{at}.mlp.up_proj", normal)
        x += linear(f"{at}.mlp.down_proj", wide)
    scores = jax.nn.log_softmax(linear("lm_head", norm("model.norm", x)))
    return -jnp.take_along_axis(scores[:, :-1], ids[:, 1:, None], -1).mean()


def blocks(array):
    """By rank, the range that it holds of each dim."""
    where = array.sharding.devices_indices_map(array.shape)
    return [[part.indices(size)[:2] for part, size in zip(where[x], array.shape)] for x in jax.devices()]


rng, layouts = np.random.default_rng(0), Layouts(model_path)
params = {name: rng.normal(len(x["shape"]) == 1, 0.05, x["shape"]) for name, x in planned["parameters"].items()}
ids = rng.integers(config["vocab_size"], size=planned["inputs"]["input_ids"]["shape"])
sharded = layouts.shard(params)
step = jax.jit(jax.value_and_grad(llama_loss), static_argnums=2)
actual = step(sharded, layouts.shard(ids, "input_ids"), layouts.constrain)
pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(step(params, ids, lambda x, _: x)))
error = max(float(np.abs(np.asarray(a) - b).max() / np.abs(b).max()) for a, b in pairs)

plain = Layouts(function_path)
args = {"x": rng.normal(size=(64, 128)), "w1": rng.normal(size=(128, 512)), "w2": rng.normal(size=(512, 128))}
y = jax.jit(lambda x, w1, w2: jnp.maximum(x @ w1, 0) @ w2, out_shardings=plain.sharding("out"))(**plain.shard(args))
np.testing.assert_allclose(y, np.maximum(args["x"] @ args["w1"], 0) @ args["w2"], atol=1e-9)
print(json.dumps({"error": error, "blocks": {name: blocks(x) for name, x in sharded.items()}, "out": blocks(y)}))
