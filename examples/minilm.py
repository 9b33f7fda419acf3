"""MiniLM, a BERT encoder that turns a sentence into a vector. `search.py` puts it to use."""

import numpy as np

import ukernel as uk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS_AT_ONCE = 512  # more would push a layer's intermediate results out of the caches


def linear(weights, bias, activation=None, *, int8):
    """A function of any number of rows. The weights are packed once, here."""
    rows, more = uk.TensorInfo((None, weights.shape[1]), "float32"), {}
    if int8:  # with a scale for each output, and as it runs, one for each row
        quant = uk.Quantization(np.abs(weights).max(axis=1, initial=1e-30) / 127, axis=0)
        weights = uk.quantize(weights, quant=quant, dtype="int8")
        more = {"weights_quant": quant, "quantize_input": True}
    return uk.dense.configure(rows, weights=weights, bias=bias, activation=activation, **more).run


def layer_norm(weight, bias, config):
    rows = uk.TensorInfo((None, len(weight)), "float32")
    return uk.layer_norm.configure(rows, weight=weight, bias=bias, eps=config["layer_norm_eps"]).run


class Attention:
    """The kernels that all layers share. Each takes any number of sentences, of any length."""

    def __init__(self, heads, head_size):
        def floats(*shape):
            return uk.TensorInfo(shape, "float32")

        by_head, scores = floats(None, heads, None, head_size), floats(None, heads, None, None)
        self.compare = uk.matmul.configure(by_head, floats(None, heads, head_size, None)).run
        self.hide = uk.add.configure(scores, floats(None, 1, 1, None)).run
        self.softmax = uk.softmax.configure(scores).run
        self.gather = uk.matmul.configure(scores, by_head).run

    def __call__(self, query, key, value, hidden, out):
        scores = self.compare(query, key.swapaxes(2, 3))
        self.hide(scores, hidden, out=scores)
        self.gather(self.softmax(scores, out=scores), value, out=out)


class Layer:
    def __init__(self, config, state, prefix, int8, attention):
        def arrays(name):
            return state[f"{prefix}.{name}.weight"], state[f"{prefix}.{name}.bias"]

        self.attention, self.heads = attention, config["num_attention_heads"]
        self.head_size = config["hidden_size"] // self.heads
        query, key, value = (arrays(f"attention.self.{name}") for name in ("query", "key", "value"))
        query = [array / np.sqrt(np.float32(self.head_size)) for array in query]

        self.project = linear(*map(np.concatenate, zip(query, key, value, strict=True)), int8=int8)
        self.mix = linear(*arrays("attention.output.dense"), int8=int8)
        self.norm_attention = layer_norm(*arrays("attention.output.LayerNorm"), config)
        self.expand = linear(*arrays("intermediate.dense"), activation=uk.gelu, int8=int8)
        self.contract = linear(*arrays("output.dense"), int8=int8)
        self.norm_output = layer_norm(*arrays("output.LayerNorm"), config)

    def attend(self, x, length, hidden):
        """Heads are views, which `matmul` reads and writes where they lie."""
        projected = self.project(x).reshape(-1, length, 3, self.heads, self.head_size)
        query, key, value = projected.transpose(2, 0, 3, 1, 4)
        attended = np.empty_like(x)
        by_head = attended.reshape(-1, length, self.heads, self.head_size).swapaxes(1, 2)
        self.attention(query, key, value, hidden, out=by_head)
        return self.mix(attended)

    def __call__(self, x, length, hidden):
        x = self.norm_attention(x + self.attend(x, length, hidden))
        return self.norm_output(x + self.contract(self.expand(x)))


class MiniLM:
    """`config` and `state` hold the model's config.json and model.safetensors.

    Its `kernel` is all of `embed` as one native plan, for any batch and length.
    """

    def __init__(self, config, state, int8=False):
        self.words = state["embeddings.word_embeddings.weight"]
        first_segment = state["embeddings.token_type_embeddings.weight"][0]
        self.positions = uk.add(state["embeddings.position_embeddings.weight"], first_segment)
        weight, bias = state["embeddings.LayerNorm.weight"], state["embeddings.LayerNorm.bias"]
        self.norm = layer_norm(weight, bias, config)
        size, heads = config["hidden_size"], config["num_attention_heads"]
        self.pool = uk.sum.configure(uk.TensorInfo((None, None, size), "float32"), axis=1).run
        attention = Attention(heads, size // heads)
        self.layers = [
            Layer(config, state, f"encoder.layer.{number}", int8, attention)
            for number in range(config["num_hidden_layers"])
        ]
        tokens, mask = uk.TensorInfo((None, None), "int64"), uk.TensorInfo((None, None), "bool")
        self.kernel = uk.fuse(self.embed).configure(tokens, mask)

    def __call__(self, tokens, mask=None):
        """A unit vector for each row of tokens. `mask` is 0 for the padding at a row's end.

        A sentence has the same bits alone and in any batch.
        """
        tokens = np.ascontiguousarray(tokens, np.int64)
        mask = np.ones(tokens.shape, bool) if mask is None else np.ascontiguousarray(mask, bool)
        step = max(TOKENS_AT_ONCE // tokens.shape[1], 1)
        parts = [np.s_[first : first + step] for first in range(0, len(tokens), step)]
        return np.concatenate([self.kernel.run(tokens[part], mask[part]) for part in parts])

    def embed(self, tokens, mask):
        batch, length = tokens.shape
        hidden = np.where(mask, np.float32(0), np.float32(-np.inf))[:, None, None]
        x = self.words[tokens] + self.positions[:length]
        x = self.norm(x.reshape(batch * length, -1))
        for layer in self.layers:
            x = layer(x, length, hidden)
        x = x.reshape(batch, length, -1)
        x[~mask] = 0
        pooled = self.pool(x)  # the mean, but for a factor that the next line takes out
        return pooled / np.sqrt(uk.vecdot(pooled, pooled))[:, None]
