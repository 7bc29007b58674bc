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
_EXPERTS = "model.layers.0.mlp.experts"


def save_gguf(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    weights = load_file(checkpoint / "model.safetensors")
    writer = gguf.GGUFWriter(path, "gpt-oss")
    _add_shape(writer, config)
    _add_tokenizer(writer, checkpoint, config["vocab_size"])
    for name, tensor in _tensors(weights):
        writer.add_tensor(name, np.ascontiguousarray(tensor))
        if name.startswith("blk.0."):
            # llama.cpp aborts unless a layer with full attention follows. Zeros add nothing.
            writer.add_tensor(name.replace(".0.", ".1."), np.zeros(tensor.shape, tensor.dtype))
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


def _tensors(weights: Mapping[str, _Tensor]) -> Iterator[tuple[str, _Tensor]]:
    """Under llama.cpp's names, each of which ends in `weight` or `bias`."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, n_blocks=1)
    for source, tensor in weights.items():
        if not source.startswith(_EXPERTS):
            module, _, part = source.replace("sinks", "sinks.weight").rpartition(".")
            yield f"{names[module]}.{part}", tensor
    # transformers keeps experts as [expert, in, out], with `gate` and `up` in alternate columns.
    for name, source, columns in (
        ("gate", "gate_up_proj", slice(0, None, 2)),
        ("up", "gate_up_proj", slice(1, None, 2)),
        ("down", "down_proj", slice(None)),
    ):
        weight, bias = weights[f"{_EXPERTS}.{source}"], weights[f"{_EXPERTS}.{source}_bias"]
        yield f"blk.0.ffn_{name}_exps.weight", weight[..., columns].swapaxes(1, 2)
        yield f"blk.0.ffn_{name}_exps.bias", bias[..., columns]
