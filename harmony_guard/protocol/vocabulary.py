"""gpt-oss's tokens: which ids are markers, which are text, and the bytes of each."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tiktoken

try:
    from openai_harmony import HarmonyEncoding, HarmonyEncodingName, load_harmony_encoding
except ImportError as error:
    raise ImportError(
        "the Harmony library is missing or damaged, as it is once openai-harmony has been "
        "uninstalled from beside oss-harmony. Run: uv pip install --reinstall oss-harmony"
    ) from error

FIRST_SPECIAL = 199998
"""Ids below this one are ordinary text. Every id from here up is special or padding."""

END_OF_TEXT = 199999
TOKENIZER_SIZE = 200019
"""gpt-oss's tokenizer has this many entries. The logits beyond them are padding."""

LOGITS_WIDTH = 201088
"""gpt-oss's width, for use where there is no model to ask."""

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""How o200k_base splits text before it merges bytes."""


class Marker(IntEnum):
    """The seven control tokens that give a turn its structure."""

    RETURN = 200002
    CONSTRAIN = 200003
    CHANNEL = 200005
    START = 200006
    END = 200007
    MESSAGE = 200008
    CALL = 200012

    @property
    def text(self) -> str:
        """The usual spelling, such as `<|end|>`. In ordinary tokens it is only text."""
        return f"<|{self.name.lower()}|>"

    @property
    def symbol(self) -> str:
        """One character that stands for the marker in a header string.

        It is a lone surrogate, so no decoded text can imitate it. With `surrogateescape`
        it encodes to one byte, 0xF8 to 0xFE, that valid UTF-8 never holds.
        """
        return _SYMBOLS[self]


_SYMBOLS = {marker: chr(0xDCF8 + index) for index, marker in enumerate(Marker)}

STOP_TOKENS = (Marker.RETURN.value, END_OF_TEXT, Marker.CALL.value)
"""The ids that end generation, as gpt-oss's `generation_config.json` lists them."""


@cache
def encoding() -> HarmonyEncoding:
    return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)


def encode(text: str) -> list[int]:
    """Tokenise Harmony source: each spelled special token becomes that token."""
    return encoding().encode(text, allowed_special="all")


def encode_text(text: str) -> list[int]:
    """Tokenise plain text: a spelled special token stays ordinary text."""
    return encoding().encode(text, disallowed_special=())


@cache
def token_bytes(token: int) -> bytes:
    """The bytes of a token, which may start or end inside a character."""
    return encoding().decode([token], errors="surrogateescape").encode("utf-8", "surrogateescape")


@cache
def ordinary_tokens() -> tuple[bytes, ...]:
    """The bytes of every ordinary token, by id. The first call takes about 0.4 s."""
    return tuple(map(token_bytes.__wrapped__, range(FIRST_SPECIAL)))


@cache
def token_ids() -> dict[bytes, int]:
    """The id of every ordinary token, by its bytes."""
    return {data: token for token, data in enumerate(ordinary_tokens())}


@cache
def linear_encoding() -> "tiktoken.Encoding":
    """Harmony's, but linear in the length of a word, and free of the GIL. It takes 1 s to make."""
    import tiktoken

    special = {encoding().decode([token]): token for token in range(FIRST_SPECIAL, LOGITS_WIDTH)}
    return tiktoken.Encoding(
        "harmony", pat_str=WORDS, mergeable_ranks=token_ids(), special_tokens=special
    )


def find_mismatch(tokenize: Callable[[str], list[int]]) -> str | None:
    """How a model's tokenizer differs from Harmony's, on the markers and on a sample of text."""
    for text in (*(marker.text for marker in Marker), _SAMPLE):
        if (found := tokenize(text)) != encode(text):
            what = "ordinary text" if text is _SAMPLE else text
            return f"it reads {what} as {found[:8]}, where Harmony has {encode(text)[:8]}"
    return None


_SAMPLE = 'assistant analysis commentary final to=functions.f {"é": [1024, "棚🫙"]}\n'


def escape_surrogates(text: str) -> str:
    """No token spells half a UTF-16 pair, so it becomes the escape by which it came in JSON."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
