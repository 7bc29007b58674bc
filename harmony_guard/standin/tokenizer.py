"""gpt-oss's tokenizer for transformers, built from the vocabulary that Harmony carries."""

from importlib.resources import files
from pathlib import Path

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    TOKENIZER_SIZE,
    Marker,
    encoding,
    ordinary_tokens,
)

# How o200k_base splits text before it merges bytes.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(ordinary_tokens())}


def save_tokenizer(folder: Path) -> None:
    special = [encoding().decode([token]) for token in range(FIRST_SPECIAL, TOKENIZER_SIZE)]
    PreTrainedTokenizerFast(
        tokenizer_object=_Converter(pattern=_SPLIT, extra_special_tokens=special).converted(),
        bos_token="<|startoftext|>",
        eos_token=Marker.RETURN.text,
        pad_token="<|endoftext|>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template=files(__package__).joinpath("chat_template.jinja").read_text("utf-8"),
    ).save_pretrained(folder)
