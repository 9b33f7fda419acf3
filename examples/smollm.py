"""SmolLM2, a small language model of Llama's design. `chat.py` puts it to use."""

import numpy as np

import ukernel as uk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32  # weights that share a scale
TOKENS_AT_ONCE = 96  # so that few scores are masked, and all stay in the caches


@uk.fuse
def rotate(x, partner, cos, sin):
    return x * cos + partner * sin


@uk.fuse
def swiglu(gate, up):
    return uk.swish(gate) * up


class Steps:
    """The kernels that all layers share. A fused function runs at each call; these do not."""

    def __init__(self, config):
        gain, rows, halves = (uk.TensorInfo([None] * ndim, "float32") for ndim in (1, 2, 4))
        self.normalize = uk.rms_norm.configure(rows, gain, eps=config["rms_norm_eps"]).run
        self.rotate = rotate.configure(halves, halves, halves, halves).run
        self.swiglu = swiglu.configure(rows, rows).run

        def by_group(rows, columns):
            return uk.TensorInfo((config["num_key_value_heads"], rows, columns), "float32")

        size, scores = config["hidden_size"] // config["num_attention_heads"], by_group(None, None)
        self.compare = uk.matmul.configure(by_group(None, size), by_group(size, None)).run
        self.hide = uk.add.configure(uk.TensorInfo([None] * 3, "float32"), rows).run
        self.softmax = uk.softmax.configure(scores).run
        self.gather = uk.matmul.configure(scores, by_group(None, size)).run


def quantized(weights, bits):
    """The codes and scales of a GGUF file's Q8_0 or Q4_0 blocks."""
    blocks = uk.cast(weights, "float32").reshape(len(weights), -1, BLOCK)
    highest, lowest = uk.max(blocks, axis=2), uk.min(blocks, axis=2)
    extreme = np.where(highest > -lowest, highest, lowest)
    # With 4 bits, the weight that is farthest from zero gets the code −8, whatever its sign.
    scale = np.abs(extreme) / 127 if bits == 8 else extreme / -8
    codes = uk.cast(uk.divide(blocks, scale[..., None]), "int8").reshape(weights.shape)
    # `dense` stores scales in float16 if that holds them, and codes in 4 bits if they fit.
    quant = uk.Quantization(uk.cast(scale, "float16"), axis=1, block=BLOCK)
    return uk.clamp(codes, high=2 ** (bits - 1) - 1, out=codes), quant


def linear(weights, bits):
    """A function of any number of float32 rows. The weights are packed once, here."""
    rows = uk.TensorInfo((None, weights.shape[1]), "float32")
    if bits == 16:
        return uk.dense.configure(rows, weights=weights).run
    codes, quant = quantized(weights, bits)
    return uk.dense.configure(rows, weights=codes, weights_quant=quant, quantize_input=True).run


def rotations(config, head_size, context):
    """For each position, the factors of a head's two halves, and of their partners."""
    exponents = uk.arange(0, head_size, 2, dtype="float32") / -head_size
    frequencies = uk.power(float(config["rope_theta"]), exponents)
    angles = uk.arange(context, dtype="float32").reshape(-1, 1, 1, 1) * frequencies
    # Both queries and keys are rotated, so each can take half of the scores' scaling.
    factors = np.float32([[[1], [1]], [[-1], [1]]]) * head_size**-0.25
    return uk.cos(angles) * factors[0], uk.sin(angles) * factors[1]


class Layer:
    def __init__(self, config, state, prefix, bits, context, steps):
        def stacked(*names):
            return np.concatenate([state[f"{prefix}.{name}.weight"] for name in names])

        self.steps = steps
        self.attention_gain = uk.cast(stacked("input_layernorm"), "float32")
        self.project = linear(stacked(*(f"self_attn.{part}_proj" for part in "qkv")), bits)
        self.mix = linear(stacked("self_attn.o_proj"), bits)
        self.mlp_gain = uk.cast(stacked("post_attention_layernorm"), "float32")
        self.expand = linear(stacked("mlp.gate_proj", "mlp.up_proj"), bits)
        self.contract = linear(stacked("mlp.down_proj"), bits)

        # A group of heads shares its keys and values.
        self.heads, self.groups = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size = config["hidden_size"] // self.heads
        self.keys = np.zeros((self.groups, self.head_size, context), np.float32)
        self.values = np.zeros((self.groups, context, self.head_size), np.float32)

    def attend(self, x, start, cos, sin, mask):
        count, stop, groups, size = len(x), start + len(x), self.groups, self.head_size
        projected = self.project(x).reshape(count, -1, size)
        halves = projected[:, :-groups].reshape(count, -1, 2, size // 2)
        rotated = self.steps.rotate(halves, halves[:, :, ::-1], cos, sin).reshape(count, -1, size)
        self.keys[:, :, start:stop] = rotated[:, self.heads :].transpose(1, 2, 0)
        self.values[:, start:stop] = projected[:, -groups:].swapaxes(0, 1)

        queries = rotated[:, : self.heads].swapaxes(0, 1).reshape(groups, -1, size)
        scores = self.steps.compare(queries, self.keys[:, :, :stop])
        if mask is not None:
            by_head = scores.reshape(self.heads, count, stop)
            self.steps.hide(by_head, mask, out=by_head)
        attended = self.steps.gather(self.steps.softmax(scores, out=scores), self.values[:, :stop])
        return self.mix(attended.reshape(self.heads, count, size).swapaxes(0, 1).reshape(count, -1))

    def __call__(self, x, *position):
        x = uk.add(x, self.attend(self.steps.normalize(x, self.attention_gain), *position))
        both = self.expand(self.steps.normalize(x, self.mlp_gain)).reshape(len(x), 2, -1)
        return uk.add(x, self.contract(self.steps.swiglu(both[:, 0], both[:, 1])))


class SmolLM:
    """`config` and `state` hold the model's config.json and model.safetensors.

    Weights take 16, 8 or 4 `bits`. There is room for `context` tokens.
    """

    def __init__(self, config, state, bits, context):
        self.words = state["model.embed_tokens.weight"]
        self.gain = uk.cast(state["model.norm.weight"], "float32")
        self.steps = Steps(config)
        self.layers = [
            Layer(config, state, f"model.layers.{number}", bits, context, self.steps)
            for number in range(config["num_hidden_layers"])
        ]
        self.cos, self.sin = rotations(config, self.layers[0].head_size, context)
        self.logits = linear(self.words, max(bits, 8))  # four bits do the most harm here

    def __call__(self, tokens, start):
        """The next token's logits. Earlier calls have given the `start` tokens before these."""
        for first in range(0, len(tokens), TOKENS_AT_ONCE):
            x = self.read(tokens[first : first + TOKENS_AT_ONCE], start + first)
        return self.logits(self.steps.normalize(x[-1:], self.gain))[0]

    def read(self, tokens, start):
        stop, mask = start + len(tokens), None
        if len(tokens) > 1:  # no token may see a later one
            mask = np.triu(np.full((len(tokens), stop), -np.inf, np.float32), start + 1)
        position = start, self.cos[start:stop], self.sin[start:stop], mask
        x = uk.cast(self.words[tokens], "float32")
        for layer in self.layers:
            x = layer(x, *position)
        return x
