"""gpt-oss's tokenizer for transformers, built from the vocabulary that Harmony carries."""

from importlib.resources import files
from pathlib import Path

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    TOKENIZER_SIZE,
    WORDS,
    Marker,
    encoding,
    token_ids,
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        return token_ids()


def save_tokenizer(folder: Path) -> None:
    special = [encoding().decode([token]) for token in range(FIRST_SPECIAL, TOKENIZER_SIZE)]
    PreTrainedTokenizerFast(
        tokenizer_object=_Converter(pattern=WORDS, extra_special_tokens=special).converted(),
        bos_token="<|startoftext|>",
        eos_token=Marker.RETURN.text,
        pad_token="<|endoftext|>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template=files(__package__).joinpath("chat_template.jinja").read_text("utf-8"),
    ).save_pretrained(folder)
