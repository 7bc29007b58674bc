"""The stand-in as a GGUF, the file that llama.cpp loads."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
from safetensors.numpy import load_file

from harmony_guard.protocol.vocabulary import END_OF_TEXT, FIRST_SPECIAL, Marker
from harmony_guard.standin import MODEL_NAME

_Tensor = npt.NDArray[Any]
_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_LINEAR = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.router",
}


def save_gguf(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    weights = load_file(checkpoint / "model.safetensors")
    writer = gguf.GGUFWriter(path, "gpt-oss")
    _add_shape(writer, config)
    _add_tokenizer(writer, checkpoint, config["vocab_size"])
    for name, source in _OUTSIDE_LAYERS.items():
        writer.add_tensor(name, weights[source])
    for name, tensor in _layer(weights):
        writer.add_tensor(f"blk.0.{name}", np.ascontiguousarray(tensor))
        # llama.cpp aborts unless a layer with full attention follows. One of zeros adds nothing.
        writer.add_tensor(f"blk.1.{name}", np.zeros(tensor.shape, tensor.dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_name(MODEL_NAME)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(2)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_expert_count(1)
    writer.add_expert_used_count(1)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, width: int) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    known = {i: (text, gguf.TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    known |= {t["id"]: (t["content"], gguf.TokenType.CONTROL) for t in tokenizer["added_tokens"]}
    tokens = [known.get(i) or (f"[PAD{i}]", gguf.TokenType.UNUSED) for i in range(width)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(FIRST_SPECIAL)
    writer.add_eos_token_id(Marker.RETURN.value)
    writer.add_pad_token_id(END_OF_TEXT)
    writer.add_add_bos_token(False)
    writer.add_chat_template((checkpoint / "chat_template.jinja").read_text("utf-8"))


def _layer(weights: Mapping[str, _Tensor]) -> Iterator[tuple[str, _Tensor]]:
    def get(name: str) -> _Tensor:
        return weights[f"model.layers.0.{name}"]

    yield "attn_norm.weight", get("input_layernorm.weight")
    yield "post_attention_norm.weight", get("post_attention_layernorm.weight")
    yield "attn_sinks.weight", get("self_attn.sinks")
    for name, source in _LINEAR.items():
        yield f"{name}.weight", get(f"{source}.weight")
        yield f"{name}.bias", get(f"{source}.bias")
    # transformers keeps experts as [expert, in, out], with `gate` and `up` in alternate columns.
    for name, source, columns in (
        ("gate", "gate_up_proj", slice(0, None, 2)),
        ("up", "gate_up_proj", slice(1, None, 2)),
        ("down", "down_proj", slice(None)),
    ):
        yield f"ffn_{name}_exps.weight", get(f"mlp.experts.{source}")[..., columns].swapaxes(1, 2)
        yield f"ffn_{name}_exps.bias", get(f"mlp.experts.{source}_bias")[..., columns]
