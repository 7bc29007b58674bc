"""Three ways to mask a turn, behind one interface.

Each takes OpenAI tools and built-ins, and returns a function that makes a matcher, which has
`fill_mask(row)` and `accept(token)`.
"""

import json
from functools import cache, partial
from types import SimpleNamespace

import llguidance.hf
import xgrammar as xgr
from llguidance import LLMatcher
from transformers import AutoTokenizer
from vllm.parser.harmony import get_harmony_structural_tag
from xgrammar.openai_tool_call_schema import FunctionToolParam

from harmony_guard import Guard, TurnSpec
from harmony_guard.protocol.vocabulary import END_OF_TEXT, LOGITS_WIDTH, STOP_TOKENS
from harmony_guard.standin.model import ensure_model

_LARK = r"""
start: (aside <|start|> "assistant"){0,16} (%(endings)s)
aside: <|channel|> channel <|message|> TEXT? <|end|>
answer: <|channel|> "final" (" " <|constrain|> ("json" | "JSON"))? <|message|> TEXT <|return|>
channel: "analysis" | "commentary"
type: (" " | " "? <|constrain|>) ("json" | "JSON" | "code")
object: %%json {"type": "object", "x-guidance": {"whitespace_pattern": "[ \\t\\n\\r]{1,64}"}}
TEXT: /(?s:.+)/
SPACE: /[ \t\n\r]{1,64}/
"""
_LARK_CALL = """
%(name)s: %(name)s_header type? <|message|> %(body)s <|call|>
%(name)s_header: <|channel|> channel %(to)s | %(to)s <|channel|> channel
%(to)s: " to=" (%(recipients)s)
"""


def ours(tools, builtins):
    return lambda: Guard(TurnSpec(tools, builtins))


def vllm_tag(tools, builtins):
    """What vLLM builds for `--tool-strict-level function`: its own tag, with any arguments."""
    loose = [
        FunctionToolParam(function={"name": tool["function"]["name"], "strict": False})
        for tool in tools
    ]
    tag = get_harmony_structural_tag(loose, builtins, "auto", reasoning=True)
    grammar = _stock_compiler().compile_structural_tag(tag)

    def make():
        matcher = xgr.GrammarMatcher(grammar, override_stop_tokens=list(STOP_TOKENS))
        return SimpleNamespace(
            fill_mask=matcher.fill_next_token_bitmask, accept=matcher.accept_token
        )

    return make


def guidance(tools, builtins):
    """The guard's grammar, written in llguidance's Lark."""
    to_json = [json.dumps("functions." + tool["function"]["name"]) for tool in tools]
    to_json += [f'"{name}." /[A-Za-z0-9_.-]+/' for name in builtins if name != "python"]
    to_python = ['"python"'] if "python" in builtins else []
    calls = {"json_call": (to_json, "SPACE? object SPACE?"), "python_call": (to_python, "TEXT?")}
    calls = {name: call for name, call in calls.items() if call[0]}
    source = _LARK % {"endings": " | ".join(["answer", *calls])}
    for name, (recipients, body) in calls.items():
        fields = {"name": name, "to": name.upper(), "recipients": " | ".join(recipients)}
        source += _LARK_CALL % {**fields, "body": body}
    start = LLMatcher(_guidance_tokenizer(), LLMatcher.grammar_from_lark(source), log_level=0)
    assert not start.is_error(), start.get_error()

    def make():
        matcher, bound = start.deep_copy(), {}

        def fill_mask(row):
            if id(row) not in bound:  # Asking numpy for the address costs more than the mask.
                bound[id(row)] = partial(
                    matcher.unsafe_compute_mask_ptr, row.ctypes.data, row.nbytes
                )
            bound[id(row)]()

        return SimpleNamespace(fill_mask=fill_mask, accept=matcher.consume_token)

    return make


PEERS = {"harmony-guard": ours, "llguidance": guidance, "vLLM's tag": vllm_tag}


@cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(ensure_model())


@cache
def _stock_compiler():
    info = xgr.TokenizerInfo.from_huggingface(_tokenizer(), vocab_size=LOGITS_WIDTH)
    return xgr.GrammarCompiler(info, cache_enabled=False)


@cache
def _guidance_tokenizer():
    return llguidance.hf.from_tokenizer(_tokenizer(), n_vocab=LOGITS_WIDTH, eos_token=END_OF_TEXT)
