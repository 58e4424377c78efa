"""Tiny random models in Hugging Face's layout, and what they compute, in NumPy."""

import functools
import io
import json

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

PIECES = 40
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "cat", "dog", "##s", "\u00e9t\u00e9", "sat"]
# The embedding and the feed-forward matrices are large enough for Adafactor to factor, and attention's are not.
T5 = {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
    "vocab_size": 256,
    "d_model": 128,
    "d_ff": 160,
    "d_kv": 8,
    "num_heads": 2,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "relative_attention_num_buckets": 8,
    "layer_norm_epsilon": 0.01,
}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "vocab_size": 150}
MT5 = FLAN | {"model_type": "mt5", "architectures": ["MT5ForConditionalGeneration"]}
BYT5 = FLAN | {"tokenizer_class": "ByT5Tokenizer", "vocab_size": 384}
BERT = {
    "model_type": "bert",
    "vocab_size": len(TOKENS),
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 20,
}


@functools.cache
def sentencepiece_model(has_sentinels=False, model_type="bpe", has_bytes=False):
    words = "the quick brown fox jumps over a lazy dog while five wizards box".split()  # noqa: SIM905
    lines = (" ".join(np.random.default_rng(seed).choice(words, 6)) for seed in range(100))
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    options = ids | {"user_defined_symbols": ["\u2581<extra_id_1>", "\u2581<extra_id_0>"] * has_sentinels}
    options |= {"hard_vocab_limit": model_type == "bpe", "byte_fallback": has_bytes}
    options["vocab_size"] = PIECES + 256 * has_bytes
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type=model_type, minloglevel=2, **options
    )
    return model.getvalue()


def random_weights(shapes):
    random = np.random.default_rng(0)
    scales = {
        name: shape[-1] ** -0.5 if len(shape) == 2 and "bias" not in name else 1 for name, shape in shapes.items()
    }
    return {name: (scales[name] * random.normal(size=shape)).astype(np.float32) for name, shape in shapes.items()}


def t5_weights(config):
    d, ff, inner = config["d_model"], config["d_ff"], config["num_heads"] * config["d_kv"]
    shapes = {"shared": (config["vocab_size"], d)}
    if "feed_forward_proj" in config:
        shapes["lm_head"] = shapes["shared"]
    for stack, blocks in (("encoder", config["num_layers"]), ("decoder", config["num_decoder_layers"])):
        attentions = ["SelfAttention", "EncDecAttention"][: 1 + (stack == "decoder")]
        shapes[f"{stack}.final_layer_norm"] = (d,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = (8, config["num_heads"])
        for block in range(blocks):
            layer = f"{stack}.block.{block}.layer"
            shapes |= {f"{layer}.{number}.layer_norm": (d,) for number in range(len(attentions) + 1)}
            for number, kind in enumerate(attentions):
                shapes |= {f"{layer}.{number}.{kind}.{x}": (d, inner) if x == "o" else (inner, d) for x in "qkvo"}
            for x in ("wi_0", "wi_1", "wo") if "feed_forward_proj" in config else ("wi", "wo"):
                shapes[f"{layer}.{len(attentions)}.DenseReluDense.{x}"] = (d, ff) if x == "wo" else (ff, d)
    return random_weights({f"{name}.weight": shape for name, shape in shapes.items()})


def bert_weights():
    d, ff = BERT["hidden_size"], BERT["intermediate_size"]
    dense = {"bert.pooler.dense": (d, d), "cls.predictions.transform.dense": (d, d), "cls.seq_relationship": (2, d)}
    norms = ["bert.embeddings", "cls.predictions.transform"]
    for layer in ("bert.encoder.layer.0", "bert.encoder.layer.1"):
        dense |= {f"{layer}.attention.{x}": (d, d) for x in ("self.query", "self.key", "self.value", "output.dense")}
        dense |= {f"{layer}.intermediate.dense": (ff, d), f"{layer}.output.dense": (d, ff)}
        norms += [f"{layer}.attention.output", f"{layer}.output"]
    tables = {"word": len(TOKENS), "position": BERT["max_position_embeddings"], "token_type": 2}
    return random_weights(
        {f"bert.embeddings.{name}_embeddings.weight": (rows, d) for name, rows in tables.items()}
        | {f"{name}.weight": shape for name, shape in dense.items()}
        | {f"{name}.bias": shape[:1] for name, shape in dense.items()}
        | {f"{name}.LayerNorm.{leaf}": (d,) for name in norms for leaf in ("weight", "bias")}
        | {"cls.predictions.bias": (len(TOKENS),)}
    )


def save(folder, config, weights, shards=1):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if "tokenizer_class" not in config:
        (folder / "spiece.model").write_bytes(sentencepiece_model(has_sentinels=config["model_type"] == "mt5"))
    (folder / "vocab.txt").write_text("\n".join(TOKENS) + "\n", encoding="utf-8")
    places = {name: f"model-{number % shards}.safetensors" for number, name in enumerate(weights)}
    if shards == 1:
        places = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file)
    return folder


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attend(queries, keys, values, bias=0.0):
    """Two heads, over one sequence."""
    q, k, v = (x.reshape(len(x), 2, -1) for x in (queries, keys, values))
    scores = np.einsum("qhd,khd->hqk", q, k) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


def position_buckets(length, causal):
    back = np.arange(length)[:, None] - np.arange(length)
    count = 8 if causal else 4
    distance, exact = np.maximum(back, 0) if causal else abs(back), count // 2
    far = exact + (np.log(np.maximum(distance, 1) / exact) / np.log(128 / exact) * (count - exact)).astype(int)
    return np.where(distance < exact, distance, np.minimum(far, count - 1)) + (0 if causal else count * (back < 0))


def t5_logits(config, weights, inputs, targets):
    w = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in weights.items()}

    def norm(x, name):
        return w[name] * x / np.sqrt((x**2).mean(-1, keepdims=True) + config["layer_norm_epsilon"])

    def attention(x, memory, name, bias=0.0):
        return (
            attend(x @ w[f"{name}.q"].T, memory @ w[f"{name}.k"].T, memory @ w[f"{name}.v"].T, bias) @ w[f"{name}.o"].T
        )

    def stack(name, ids, blocks, memory=None):
        x, causal = w["shared"][ids], memory is not None
        table = w[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"]
        bias = table[position_buckets(len(ids), causal)].transpose(2, 0, 1) - causal * 1e9 * (1 - np.tri(len(ids)))
        for layer in (f"{name}.block.{block}.layer" for block in range(blocks)):
            h = norm(x, f"{layer}.0.layer_norm")
            x = x + attention(h, h, f"{layer}.0.SelfAttention", bias)
            if causal:
                x = x + attention(norm(x, f"{layer}.1.layer_norm"), memory, f"{layer}.1.EncDecAttention")
            h, dense = norm(x, f"{layer}.{1 + causal}.layer_norm"), f"{layer}.{1 + causal}.DenseReluDense"
            if "feed_forward_proj" in config:
                h = gelu(h @ w[f"{dense}.wi_0"].T) * (h @ w[f"{dense}.wi_1"].T)
            else:
                h = np.maximum(h @ w[f"{dense}.wi"].T, 0)
            x = x + h @ w[f"{dense}.wo"].T
        return norm(x, f"{name}.final_layer_norm")

    memory = stack("encoder", inputs, config["num_layers"])
    x = stack("decoder", [0, *targets[:-1]], config["num_decoder_layers"], memory)
    return x @ w["lm_head"].T if "lm_head" in w else x * config["d_model"] ** -0.5 @ w["shared"].T


def bert_log_probabilities(weights, ids, types):
    """Returns those of each position's word, and those of the next sentence."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    words, places, kinds = (w[f"bert.embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type"))
    x = norm(words[ids] + places[: len(ids)] + kinds[types], "bert.embeddings")
    for layer in ("bert.encoder.layer.0", "bert.encoder.layer.1"):
        q, k, v = (dense(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        x = norm(x + dense(attend(q / 8**0.5, k, v), f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        x = norm(x + dense(gelu(dense(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense"), f"{layer}.output")
    h = norm(gelu(dense(x, "cls.predictions.transform.dense")), "cls.predictions.transform")
    pooled = np.tanh(dense(x[:1], "bert.pooler.dense"))
    logits = (h @ words.T + w["cls.predictions.bias"], dense(pooled, "cls.seq_relationship"))
    return [x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in logits]
