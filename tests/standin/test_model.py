"""The checkpoint, as transformers sees it, and its cache."""

import json
import shutil

import pytest
import torch
from openai_harmony import (
    Author,
    Conversation,
    DeveloperContent,
    Message,
    Role,
    SystemContent,
    ToolDescription,
)

from harmony_guard.parsing import parse
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, TOKENIZER_SIZE, encode, encoding
from harmony_guard.standin import tokenizer as tokenizer_module
from harmony_guard.standin import topics, training
from harmony_guard.standin.corpus import Corpus
from harmony_guard.standin.dice import UNKNOWN
from harmony_guard.standin.model import ensure_model
from harmony_guard.standin.network import PADDING, WINDOW, Network


def test_every_turn_in_the_corpus_is_well_formed():
    corpus, letter = Corpus(0), encode("x")[0]
    for _ in range(3000):
        turn = [letter if token == UNKNOWN else token for token in corpus.example().turn]
        assert not parse(turn).faults, encoding().decode(turn)
        encoding().parse_messages_from_completion_tokens(turn, Role.ASSISTANT, strict=True)


def test_the_tokenizer_is_harmonys(tokenizer):
    text = "<|start|>I'll say HTTPServer's 12345 naïve\r\n\n  東京 🙂 a/b//\n\t{}<|call|>  "
    assert len(tokenizer) == TOKENIZER_SIZE
    assert tokenizer.encode(text) == encode(text)
    assert tokenizer.decode(encode(text)) == text


def test_the_chat_template_renders_as_harmony_does(tokenizer):
    call = {"function": {"name": "get_weather", "arguments": {"city": "Rome"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "sunny"},
    ]
    tools = [ToolDescription.new(**tool["function"]) for tool in topics.TOOLS]
    developer = DeveloperContent.new().with_instructions("Be brief.").with_function_tools(tools)
    message, address = Message.from_role_and_content, "functions.get_weather"
    conversation = [
        message(Role.SYSTEM, SystemContent.new()),
        message(Role.DEVELOPER, developer),
        message(Role.USER, "Weather?"),
        message(Role.ASSISTANT, "Look.").with_channel("analysis"),
        message(Role.ASSISTANT, '{"city": "Rome"}')
        .with_channel("commentary")
        .with_recipient(address)
        .with_content_type("<|constrain|>json"),
        Message.from_author_and_content(Author.new(Role.TOOL, address), "sunny")
        .with_channel("commentary")
        .with_recipient("assistant"),
    ]
    wanted = encoding().render_conversation_for_completion(
        Conversation.from_messages(conversation), Role.ASSISTANT
    )
    assert encoding().decode(wanted) == tokenizer.apply_chat_template(
        messages, tools=list(topics.TOOLS), add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("length", [5, WINDOW, 3 * WINDOW])
@torch.inference_mode()
def test_the_last_window_gives_transformers_logits(standin_model, model, length):
    network, corpus = Network.load(standin_model), Corpus(1)
    tokens = [token for _ in range(20) for token in corpus.example().prompt][-length:]
    tokens[-4] = 123456  # outside the corpus
    wanted = model(torch.tensor([tokens]), logits_to_keep=1).logits[0, 0]
    found = network(torch.tensor([([PADDING] * WINDOW + tokens)[-WINDOW:]]))[0, 0][network.rows]
    assert wanted.shape == (LOGITS_WIDTH,)
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


def test_generate_calls_a_tool_after_a_long_prompt(model, tokenizer):
    question = topics.FUNCTION_QUESTIONS[0]
    messages = [
        {"role": "system", "content": "Mind the zeppelins overhead. " * 150},
        {"role": "user", "content": question.text},
    ]
    inputs = tokenizer.apply_chat_template(
        messages, tools=list(topics.TOOLS), add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=60)
    (call,) = parse(output[0, inputs["input_ids"].shape[1] :].tolist(), strict=True).tool_calls
    assert (call.name, json.loads(call.arguments)) == (question.tool, question.arguments)


class TestCache:
    @pytest.fixture
    def builds(self, monkeypatch, tmp_path):
        """Swap the minute of training for a line of text, and count the times that it runs."""
        builds = []

        def save(folder):
            builds.append(folder)
            (folder / "model.safetensors").write_text("weights")

        monkeypatch.setenv("HARMONY_GUARD_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(training, "save_model", save)
        monkeypatch.setattr(tokenizer_module, "save_tokenizer", lambda folder: None)
        return builds

    def test_it_is_built_once(self, builds, tmp_path):
        assert ensure_model() == ensure_model()
        assert ensure_model().parent == tmp_path / "cache"
        assert len(builds) == 1

    @pytest.mark.parametrize(
        "damage",
        [
            lambda folder: (folder / "model.safetensors").write_text("weighty"),
            lambda folder: (folder / "model.safetensors").unlink(),
            lambda folder: (folder / "SHA256SUMS").unlink(),
            lambda folder: shutil.move(folder, folder.with_suffix(".partial")),
        ],
        ids=["altered", "missing", "unlisted", "interrupted"],
    )
    def test_a_broken_one_is_rebuilt(self, builds, damage):
        damage(ensure_model())
        assert (ensure_model() / "model.safetensors").read_text() == "weights"
        assert len(builds) == 2

    def test_it_defaults_to_the_xdg_folder(self, builds, monkeypatch, tmp_path):
        monkeypatch.delenv("HARMONY_GUARD_CACHE")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert ensure_model().parent == tmp_path / "harmony-guard"
