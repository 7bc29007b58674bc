"""Train the stand-in from a seed, and save it as a transformers checkpoint."""

import math
import string
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, GptOssConfig, GptOssForCausalLM

from harmony_guard.protocol.vocabulary import (
    END_OF_TEXT,
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    STOP_TOKENS,
    Marker,
    encode,
)
from harmony_guard.standin import network
from harmony_guard.standin.corpus import Corpus, Example
from harmony_guard.standin.dice import UNKNOWN
from harmony_guard.standin.network import PADDING, WINDOW, Network

_SEED = 0
_STEPS = 1200
_BATCH = 16
_LEARNING_RATE = 8e-3
_WEIGHT_DECAY = 0.3
"""It keeps the model from growing certain, and so sets how often sampling breaks a turn."""
_UNKNOWN_HANDICAP = 1.5 * math.log(LOGITS_WIDTH)
"""Added to the shared logit of the unknown tokens while training. At a temperature of 1.5,
all of them together are then as unlikely as one wrong token that the model knows."""


def save_model(folder: Path) -> None:
    # Tensors this small gain little from threads, and lose much when the cores are busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        trained = _train()
    finally:
        torch.set_num_threads(threads)
    save_file(trained.full_weights(), folder / "model.safetensors", {"format": "pt"})
    _config(LOGITS_WIDTH).save_pretrained(folder)
    GenerationConfig(
        do_sample=True,
        bos_token_id=FIRST_SPECIAL,
        eos_token_id=list(STOP_TOKENS),
        pad_token_id=END_OF_TEXT,
    ).save_pretrained(folder)


def _config(width: int) -> GptOssConfig:
    return GptOssConfig.from_dict(
        {
            "architectures": [GptOssForCausalLM.__name__],
            "dtype": "float32",
            "vocab_size": width,
            "eos_token_id": Marker.RETURN.value if width == LOGITS_WIDTH else None,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "num_local_experts": 1,
            "num_experts_per_tok": 1,
            "initializer_range": 0.08,
            "head_dim": network.HEAD_SIZE,
            "layer_types": ["sliding_attention"],
            "sliding_window": WINDOW,
            "rope_parameters": {"rope_type": "default", "rope_theta": network.ROPE_THETA},
            "rms_norm_eps": network.NORM_EPSILON,
            "swiglu_alpha": network.SWIGLU_ALPHA,
            "swiglu_limit": network.SWIGLU_LIMIT,
        }
    )


def _train() -> Network:
    corpus = Corpus(_SEED)
    examples = [corpus.example() for _ in range(_STEPS * _BATCH)]
    model = _untrained(examples)
    optimizer = torch.optim.AdamW(
        model.weights.values(), betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, _STEPS, pct_start=0.1, cycle_momentum=False
    )
    handicap = functional.pad(torch.tensor([_UNKNOWN_HANDICAP]), (len(model.known), 0))
    batches = [examples[step::_STEPS] for step in range(_STEPS)]
    for batch in track(batches, "Training the stand-in", console=Console(stderr=True)):
        tokens, targets = _tensors(batch)
        taught = targets != PADDING
        logits = model(tokens, last=targets.shape[1])[taught] + handicap
        functional.cross_entropy(logits, model.rows[targets[taught]]).backward()
        torch.nn.utils.clip_grad_norm_(model.weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def _untrained(examples: Sequence[Example]) -> Network:
    known = {token for example in examples for token in example.prompt + example.turn}
    known = (known | {encode(character)[0] for character in string.punctuation}) - {UNKNOWN}
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(_SEED)
        weights = dict(GptOssForCausalLM(_config(len(known) + 1)).named_parameters())
    torch.nn.init.zeros_(weights["model.layers.0.self_attn.sinks"])
    return Network(weights, torch.tensor(sorted(known)))


def _tensors(batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Prompts padded on the left and turns on the right, and what follows each turn position."""
    length = max(len(example.turn) for example in batch)
    tokens, targets = [], []
    for prompt, turn, taught in batch:
        fill = [PADDING] * (length - len(turn))
        tokens.append(([PADDING] * WINDOW + prompt)[-WINDOW:] + (turn + fill)[:-1])
        targets.append(
            [t if kept else PADDING for t, kept in zip(turn, taught, strict=True)] + fill
        )
    return torch.tensor(tokens), torch.tensor(targets)
