"""llama.cpp through its C interface, on GGUF files that are written from the same weights."""

import ctypes
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

NAME = "llama.cpp"

_Type = gguf.GGMLQuantizationType
_TYPES = {16: _Type.BF16, 8: _Type.Q8_0, 4: _Type.Q4_0}

_ignore_log = llama.llama_log_callback(lambda level, text, data: None)
llama.llama_log_set(_ignore_log, None)
llama.llama_backend_init()


def write(path: Path, config: dict[str, Any], state: dict[str, np.ndarray], bits: int) -> None:
    """The embeddings keep 8 bits or more, as in ours. There is no vocabulary: tokens are given."""
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, stored in state.items():
        array = stored.astype(np.float32)
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, not a head's two halves
            halves = array.reshape(-1, 2, head_size // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = _TYPES[max(bits, 8) if "embed" in name else bits] if array.ndim == 2 else _Type.F32
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """Is called as the example's `SmolLM` is."""

    def __init__(self, path: Path, context: int, threads: int, flash_attention: bool) -> None:
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not model:
            raise RuntimeError(f"{NAME} cannot load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = context, int(flash_attention)
        options.n_threads = options.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, options)
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        weakref.finalize(self, _free, self._context, model)

    def __call__(self, tokens: list[int], start: int) -> np.ndarray:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), 0, start, -1)
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if status := llama.llama_decode(
            self._context, llama.llama_batch_get_one(array, len(array))
        ):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), [self._words])


def _free(context: Any, model: Any) -> None:
    llama.llama_free(context)
    llama.llama_model_free(model)
