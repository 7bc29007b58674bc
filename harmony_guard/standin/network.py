"""The stand-in's forward pass, for training and for the worker.

It computes what transformers' `GptOssForCausalLM` does for these weights, and two choices of
shape make that cheap. With one sliding-window layer, the next token depends on the last
`WINDOW` tokens alone, so there is no cache to keep and no prompt to prefill. And all tokens
outside the corpus share one embedding and one output row, so the 201,088 logits hold only a
few hundred different values.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH

WINDOW = 256
HEAD_SIZE = 16
ROPE_THETA = 2000.0
NORM_EPSILON = 1e-5
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
PADDING = -1

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class Network:
    """Weights under transformers' names, cut down to the `known` ids and one row for the rest."""

    def __init__(self, weights: Mapping[str, Tensor], known: Tensor) -> None:
        self.weights = weights
        self.known = known
        self.rows = torch.full((LOGITS_WIDTH,), len(known))
        """For each token, its row in the embedding and its column in the logits."""
        self.rows[known] = torch.arange(len(known))

    @classmethod
    def load(cls, folder: Path) -> Self:
        weights = load_file(folder / "model.safetensors")
        known = (weights[_OUTPUT] != weights[_OUTPUT][-1]).any(dim=1).nonzero().flatten()
        kept = torch.cat([known, torch.tensor([LOGITS_WIDTH - 1])])
        weights |= {name: weights[name][kept] for name in (_EMBEDDING, _OUTPUT)}
        return cls({name: weight.clone() for name, weight in weights.items()}, known)

    def full_weights(self) -> dict[str, Tensor]:
        """The state dict of the same model with a row for every token."""
        spread = {name: self.weights[name][self.rows] for name in (_EMBEDDING, _OUTPUT)}
        return {name: weight.detach() for name, weight in {**self.weights, **spread}.items()}

    def __call__(self, tokens: Tensor, last: int = 1) -> Tensor:
        """The logits after each of the `last` positions, for a batch padded with `PADDING`."""
        rows = self.rows[tokens]
        hidden = functional.embedding(rows[:, -last:], self.weights[_EMBEDDING])
        hidden = hidden + self._attend(rows, tokens != PADDING, last)
        hidden = hidden + self._expert(hidden)
        hidden = _norm(hidden, self.weights["model.norm.weight"])
        return torch.matmul(hidden, self.weights[_OUTPUT].T)

    def _attend(self, rows: Tensor, present: Tensor, last: int) -> Tensor:
        table = _norm(self.weights[_EMBEDDING], self._layer("input_layernorm.weight"))

        def heads(name: str, rows: Tensor) -> Tensor:
            projected = functional.embedding(rows, self._project(name, table))
            return projected.view(*rows.shape, -1, HEAD_SIZE).transpose(1, 2)

        # gpt-oss's attention sink stays at zero, which makes it one more key and value of zeros.
        places = torch.arange(rows.shape[1])
        query = _rotate(heads("q_proj", rows[:, -last:]), places[-last:])
        key = functional.pad(_rotate(heads("k_proj", rows), places), (0, 0, 1, 0))
        value = functional.pad(heads("v_proj", rows), (0, 0, 1, 0))
        distance = places[-last:, None] - places
        visible = (distance >= 0) & (distance < WINDOW) & present[:, None, None, :]
        attended = functional.scaled_dot_product_attention(
            query, key, value, functional.pad(visible, (1, 0), value=True), enable_gqa=True
        )
        return self._project("o_proj", attended.transpose(1, 2).flatten(2))

    def _expert(self, hidden: Tensor) -> Tensor:
        """There is one, so the router has nothing to choose."""
        gate_up, gate_up_bias, down, down_bias = (
            self._layer(f"mlp.experts.{name}")[0]
            for name in ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
        )
        hidden = _norm(hidden, self._layer("post_attention_layernorm.weight"))
        gate = (hidden @ gate_up[:, ::2] + gate_up_bias[::2]).clamp(max=SWIGLU_LIMIT)
        up = (hidden @ gate_up[:, 1::2] + gate_up_bias[1::2]).clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return ((up + 1) * gate * torch.sigmoid(gate * SWIGLU_ALPHA)) @ down + down_bias

    def _project(self, name: str, hidden: Tensor) -> Tensor:
        weight, bias = (self._layer(f"self_attn.{name}.{part}") for part in ("weight", "bias"))
        return functional.linear(hidden, weight, bias)

    def _layer(self, name: str) -> Tensor:
        return self.weights[f"model.layers.0.{name}"]


def _norm(hidden: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, NORM_EPSILON)


def _rotate(heads: Tensor, places: Tensor) -> Tensor:
    angles = places[:, None] * ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    cos, sin = angles.cos(), angles.sin()
    swapped = heads.roll(HEAD_SIZE // 2, dims=-1)
    return heads * torch.cat([cos, cos], dim=-1) + swapped * torch.cat([-sin, sin], dim=-1)
