"""Writing a dense Granite 4 model as an 8-bit GGUF file, without torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

FILES = ("config.json", "chat_template.jinja", "tokenizer.json", "model.safetensors")

_Q8 = gguf.GGMLQuantizationType.Q8_0
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "output_linear": "ffn_down",
}


def convert(source: Path, target: Path) -> None:
    """Read `FILES` from the folder `source`, and write `target`."""
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "granite")
    try:
        _add_shape(writer, config)
        _add_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
        writer.add_chat_template((source / "chat_template.jinja").read_text("utf-8"))
        for name, weights in _tensors(source / "model.safetensors", config):
            if weights.ndim == 1:
                writer.add_tensor(f"{name}.weight", weights)
            else:
                writer.add_tensor(f"{name}.weight", gguf.quantize(weights, _Q8), raw_dtype=_Q8)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        # Control tokens are left out of a reply's text, so <tool_call> must not be one.
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts, kinds = zip(*(tokens[id] for id in range(config["vocab_size"])), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each tensor as float32, under llama.cpp's name and in its layout."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with SafetensorsLocal(path) as tensors:
        for name, tensor in tensors.items():
            # A bfloat16 is the upper half of a float32.
            bits = tensor.mmap_bytes().view("<u2").astype(np.uint32)
            bits <<= 16
            weights = bits.view(np.float32).reshape(tensor.shape)
            parts = name.split(".")  # model.norm.weight, model.layers.3.self_attn.q_proj.weight
            block, kind = f"blk.{parts[2]}." if parts[1] == "layers" else "", parts[-2]
            if kind == "input_linear":
                gate, up = np.split(weights, 2)
                yield f"{block}ffn_gate", gate
                yield f"{block}ffn_up", up
            elif kind in heads:
                yield block + _NAMES[kind], _interleave(weights, heads[kind])
            else:
                yield block + _NAMES[kind], weights


def _interleave(weights: NDArray[Any], heads: int) -> NDArray[Any]:
    """Rotary embedding pairs a head's two halves in the source, and neighbours in llama.cpp."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
