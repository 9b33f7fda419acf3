"""The examples' models against PyTorch and ONNX Runtime: small and random, and then as trained."""

import json
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import HAS_SIMD, assert_same, needs_simd

import ukernel as uk

torch = pytest.importorskip("torch")
functional = torch.nn.functional


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return pytest.importorskip


def download(model, name):
    return pytest.importorskip("huggingface_hub").hf_hub_download(model, name)


def trained(model):
    pytest.importorskip("ml_dtypes")
    config = json.loads(Path(download(model, "config.json")).read_bytes())
    load_file = pytest.importorskip("safetensors.numpy").load_file
    return config, load_file(download(model, "model.safetensors"))


def random_state(shapes, dtype):
    random = np.random.default_rng(0)
    return {
        name: random.normal(0, shape[-1] ** -0.5 if shape[1:] else 1, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def tensors(state):
    return {name: torch.tensor(array.astype(np.float32)) for name, array in state.items()}


def resnet18_in_torch(state, images):
    """As it was trained: NCHW, with nothing folded."""

    def layer(x, name, norm, stride=1):
        weights = state[f"{name}.weight"]
        x = functional.conv2d(x, weights, stride=stride, padding=weights.shape[2] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(state[f"{norm}.{key}"] for key in keys))

    x = layer(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    for name in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        shrinks = f"{name}.downsample.0.weight" in state
        y = layer(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu()
        if shrinks:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + layer(y, f"{name}.conv2", f"{name}.bn2")).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def bert_in_torch(config, state, tokens):
    def apply(name, x):
        weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
        if name.endswith("LayerNorm"):
            return functional.layer_norm(x, weight.shape, weight, bias, config["layer_norm_eps"])
        return functional.linear(x, weight, bias)

    indices = {"word": tokens, "position": np.arange(tokens.shape[1]), "token_type": 0}
    x = sum(state[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in indices.items())
    x = apply("embeddings.LayerNorm", x)
    for at in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        parts = (apply(f"{at}.attention.self.{name}", x) for name in ("query", "key", "value"))
        heads = (p.unflatten(2, (config["num_attention_heads"], -1)).transpose(1, 2) for p in parts)
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = apply(f"{at}.attention.output.LayerNorm", x + apply(f"{at}.attention.output.dense", y))
        y = functional.gelu(apply(f"{at}.intermediate.dense", x))
        x = apply(f"{at}.output.LayerNorm", x + apply(f"{at}.output.dense", y))
    return functional.normalize(x.mean(1)).numpy()


def llama_in_torch(config, state, tokens):
    """The logits after every token, with no cache."""
    size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    turns = torch.exp(1j * torch.outer(torch.arange(len(tokens)), frequencies))

    def apply(name, x):
        weight = state[f"model.{name}.weight"]
        if name.endswith("norm"):
            return functional.rms_norm(x, weight.shape, weight, config["rms_norm_eps"])
        return functional.linear(x, weight)

    def rotated(x):
        points = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([points.real, points.imag], -1)

    x = state["model.embed_tokens.weight"][tokens]
    for at in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        y = apply(f"{at}.input_layernorm", x)
        parts = (apply(f"{at}.self_attn.{part}_proj", y) for part in "qkv")
        q, k, v = (part.unflatten(1, (-1, size)).transpose(0, 1) for part in parts)
        y = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + apply(f"{at}.self_attn.o_proj", y.transpose(0, 1).flatten(1))
        y = apply(f"{at}.post_attention_layernorm", x)
        y = functional.silu(apply(f"{at}.mlp.gate_proj", y)) * apply(f"{at}.mlp.up_proj", y)
        x = x + apply(f"{at}.mlp.down_proj", y)
    head = state.get("head", state["model.embed_tokens.weight"])
    return functional.linear(apply("norm", x), head).numpy()


def small_bert():
    layers = {f"attention.self.{name}": (64, 64) for name in ("query", "key", "value")} | {
        "attention.output.dense": (64, 64),
        "attention.output.LayerNorm": (64,),
        "intermediate.dense": (128, 64),
        "output.dense": (64, 128),
        "output.LayerNorm": (64,),
    }
    parts = {f"encoder.layer.{n}.{name}": shape for n in (0, 1) for name, shape in layers.items()}
    parts |= {f"embeddings.{k}_embeddings": (130, 64) for k in ("word", "position", "token_type")}
    parts["embeddings.LayerNorm"] = (64,)
    shapes = {f"{name}.weight": shape for name, shape in parts.items()}
    state = random_state(shapes | {f"{name}.bias": s[:1] for name, s in parts.items()}, "float32")
    config = {
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "layer_norm_eps": 1e-12,
    }
    return config, state


def test_a_small_bert_matches_torch(example):
    (config, state), tokens = small_bert(), np.random.default_rng(0).integers(50, size=(3, 29))

    model = example("minilm").MiniLM(config, state)
    vectors = model(tokens)

    assert model.kernel.is_native == HAS_SIMD
    np.testing.assert_allclose(vectors, bert_in_torch(config, tensors(state), tokens), atol=2e-6)


BY_SIZE = pytest.mark.parametrize(
    "size", ["small", pytest.param("trained", marks=pytest.mark.slow)]
)


@needs_simd
@BY_SIZE
def test_a_sentence_has_the_same_bits_alone_and_in_a_padded_batch(example, size):
    minilm, lengths = example("minilm"), np.array([1, 9, 33, 50, 61, 113, 128])
    model = minilm.MiniLM(*small_bert() if size == "small" else trained(minilm.MODEL))
    tokens = np.random.default_rng(0).integers(len(model.words), size=(len(lengths), 128))
    together = model(tokens, np.arange(128) < lengths[:, None])
    for sentence, length, vector in zip(tokens, lengths, together, strict=True):
        assert_same(model(sentence[None, :length])[0], vector, length)


def logits_in_steps(model, tokens, stops):
    starts = [0, *stops[:-1]]
    return np.array([model(tokens[a:b], a) for a, b in zip(starts, stops, strict=True)])


def small_llama():
    layers = {f"self_attn.{part}_proj": (256 if part in "qo" else 128, 256) for part in "qkvo"} | {
        "input_layernorm": (256,),
        "post_attention_layernorm": (256,),
        "mlp.gate_proj": (64, 256),
        "mlp.up_proj": (64, 256),
        "mlp.down_proj": (256, 64),
    }
    parts = {f"layers.{n}.{name}": shape for n in (0, 1) for name, shape in layers.items()}
    parts |= {"embed_tokens": (64, 256), "norm": (256,)}
    state = random_state({f"model.{name}.weight": s for name, s in parts.items()}, "float16")
    config = {
        "hidden_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100,
    }
    return config, state


@needs_simd
@BY_SIZE
def test_a_prompt_has_the_same_logits_in_pieces_and_whole(example, size):
    smollm = example("smollm")
    model = smollm.SmolLM(*small_llama() if size == "small" else trained(smollm.MODEL), 8, 112)
    tokens = np.random.default_rng(0).integers(len(model.words), size=112).tolist()
    whole = model(tokens, 0)
    for piece in (1, 7, 16):
        assert_same(logits_in_steps(model, tokens, range(piece, 113, piece))[-1], whole, piece)


def test_a_small_llama_matches_torch_however_its_tokens_arrive(example):
    config, state = small_llama()
    tokens, stops = np.random.default_rng(0).integers(64, size=56).tolist(), [50, 54, 55, 56]

    logits = logits_in_steps(example("smollm").SmolLM(config, state, 16, 60), tokens, stops)

    expected = llama_in_torch(config, tensors(state), tokens)[np.subtract(stops, 1)]
    np.testing.assert_allclose(logits, expected, atol=3e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_are_those_of_a_gguf_file(example, bits):
    gguf = pytest.importorskip("gguf")
    weights = np.random.default_rng(0).normal(size=(200, 96)).astype(np.float32)
    weights[0], weights[1] = 0, np.abs(weights[1])

    codes, quant = example("smollm").quantized(weights, bits)

    kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
    expected = gguf.dequantize(gguf.quantize(weights, kind), kind)
    assert np.array_equal(uk.dequantize(codes, quant=quant), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_search_reads_text_as_people_save_it(example, tmp_path, encoding, newline):
    lines = {1: "Le café est très bon: £5.", 3: "It’s “closed” on Sundays."}
    (tmp_path / "a.txt").write_text(f"{lines[1]}\n \n\t{lines[3]}", encoding, newline=newline)
    assert example("search").read_lines(tmp_path / "a.txt") == lines


@pytest.mark.slow
def test_trained_resnet18_matches_torch(example):
    resnet18 = example("resnet18")
    _, state = trained(resnet18.MODEL)
    photos = [resnet18.skimage.data.chelsea(), resnet18.skimage.data.coffee()]
    images = np.concatenate([resnet18.model_input(resnet18.Image.fromarray(p)) for p in photos])
    expected = resnet18_in_torch(tensors(state), images)
    kernel = resnet18.network_kernel(state)
    assert kernel.is_native == HAS_SIMD
    np.testing.assert_allclose(kernel.run(images), expected, rtol=0, atol=2e-4)


PHOTOGRAPHS = (
    "astronaut brick camera chelsea coffee coins grass gravel hubble_deep_field moon rocket "
    "immunohistochemistry"
)


@needs_simd
@pytest.mark.slow
def test_few_tiles_of_photographs_are_summed_directly(example, monkeypatch):
    """A tile that is summed directly has the general kernel's bits. -s prints the share."""
    resnet18, configure, direct = example("resnet18"), uk.conv2d.configure, []

    def compared(info, **params):
        kernel = configure(info, **params)
        if "winograd" not in kernel.name:
            return kernel
        plain = params | {"activation": None}
        fast = configure(info, **plain)
        with uk.use(exclude="*winograd*"):
            general = configure(info, **plain)

        def run(x):
            side = int(kernel.name[-1])
            direct.extend((fast.run(x) == general.run(x))[:, ::side, ::side].all(3).flat)
            return kernel.run(x)

        return types.SimpleNamespace(run=run, output=kernel.output)

    monkeypatch.setattr(uk.conv2d, "configure", compared)
    images = uk.TensorInfo((None, 224, 224, 3), "float32")
    network = resnet18.forward_pass(trained(resnet18.MODEL)[1], images)
    for name in PHOTOGRAPHS.split():
        photo = resnet18.Image.fromarray(getattr(resnet18.skimage.data, name)())
        network(resnet18.model_input(photo))
    print(f"{sum(direct)} of {len(direct)} tiles were summed directly")
    assert len(direct) > 10_000 and np.mean(direct) < 0.01


@pytest.mark.slow
def test_trained_minilm_matches_onnx_runtime_and_int8_keeps_its_cosines(example):
    search, path = example("search"), download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    model, random = search.MiniLM(*trained(search.MODEL)), np.random.default_rng(0)
    sentences = [[101, *random.integers(2000, 9000, n), 102] for n in (1, 254, 14, 254, 254, 14)]
    expected = []
    for tokens in (np.array([sentence]) for sentence in sentences):
        feed = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
        pooled = session.run(None, feed)[0].mean(axis=1)
        expected.append(pooled[0] / np.linalg.norm(pooled))
        np.testing.assert_allclose(model(tokens)[0], expected[-1], rtol=0, atol=2e-6)

    codes = search.embed(model, sentences)
    cosines, rows = search.best_matches(codes, codes[2], 99)
    assert rows[0] == 2 and sorted(rows) == list(range(6))
    np.testing.assert_allclose(cosines, (np.array(expected) @ expected[2])[rows], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_trained_smollm_matches_torch_on_the_weights_that_it_holds(example, bits):
    smollm = example("smollm")
    config, state = trained(smollm.MODEL)
    tokens, stops = list(range(1000, 1040)), [30, 38, 39, 40]
    logits = logits_in_steps(smollm.SmolLM(config, state, bits, 40), tokens, stops)

    held = {}
    for name, weights in state.items():
        if bits < 16 and weights.ndim == 2:
            codes, quant = smollm.quantized(weights, 8 if "embed" in name else bits)
            held[name] = codes * quant.scale.repeat(32, axis=1)
    held["head"] = held.pop("model.embed_tokens.weight", state["model.embed_tokens.weight"])
    expected = llama_in_torch(config, tensors(state | held), tokens)[np.subtract(stops, 1)]
    # With narrow weights the inputs are quantized too, which PyTorch's are not.
    assert np.abs(logits - expected).mean() < (1e-4 if bits == 16 else 0.1 * expected.std())
