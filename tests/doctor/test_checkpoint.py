"""The checkpoint checks, on the stand-in's folder with one thing spoiled at a time."""

import json
import shutil

import huggingface_hub
import pytest

from harmony_guard.doctor import checkpoint


@pytest.fixture
def whole(standin_model, tmp_path):
    """Without the weights."""
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        shutil.copy(standin_model / name, tmp_path)
    return tmp_path


@pytest.fixture
def folder(whole, monkeypatch):
    """For tests of the settings, which need not wait for the tokenizer to load."""
    monkeypatch.setattr(checkpoint, "_tokenizer", lambda path: ())
    return whole


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_good_checkpoint(doctor, whole):
    outcome = doctor(whole)
    assert outcome.status == 0
    checks = ["model type", "logits", "control tokens", "vocabulary", "stop tokens", "sampling"]
    assert outcome.having("ok")[3:] == checks


@pytest.mark.parametrize(
    ("file", "changes", "check", "words"),
    [
        ("config", {"model_type": "llama\x1b[2J"}, "model type", r"llama\x1b[2J"),
        ("config", {"vocab_size": 199998}, "logits", "199998"),
        ("generation_config", {"eos_token_id": [200002, 199999]}, "stop tokens", "after <|call|>"),
        ("generation_config", {"eos_token_id": 200012}, "stop tokens", "after <|return|>"),
        ("generation_config", {"eos_token_id": [200002, 200012, 200007]}, "stop tokens", "<|end|>"),
        ("generation_config", {"temperature": 0.6, "top_k": 20}, "sampling", "temperature, top_k"),
        ("generation_config", {"top_k": "all"}, "sampling", "top_k is 'all'"),
    ],
)
def test_a_bad_setting(doctor, folder, file, changes, check, words):
    edit(folder / f"{file}.json", **changes)
    outcome = doctor(folder)
    assert (outcome.status, outcome.having("PROBLEM")) == (1, [check])
    assert words in outcome.text


def test_recommended_values_may_be_spelled_out(doctor, folder):
    edit(folder / "generation_config.json", temperature=1, top_p=1.0, top_k=-1, min_p=None)
    assert "sampling" in doctor(folder).having("ok")


def test_without_a_generation_config_the_models_own_counts(doctor, folder):
    (folder / "generation_config.json").unlink()
    outcome = doctor(folder)
    assert (outcome.having("PROBLEM"), outcome.having("warning")) == (["stop tokens"], ["sampling"])


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe{\x00}\x00", b"[" * 100_000], ids=len)
def test_a_broken_file_does_not_stop_the_other_checks(doctor, folder, content):
    (folder / "config.json").write_bytes(content)
    outcome = doctor(folder)
    assert (outcome.status, outcome.having("PROBLEM")) == (1, ["files"])
    assert "stop tokens" in outcome.having("ok")


def test_a_tokenizer_with_other_ids(doctor, whole):
    path = whole / "tokenizer.json"
    tokenizer = json.loads(path.read_text("utf-8").replace("<|call|>", "<|ghissue|>"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Ġzebra"], vocabulary["Ġshelf"] = vocabulary["Ġshelf"], vocabulary["Ġzebra"]
    path.write_text(json.dumps(tokenizer))
    outcome = doctor(whole)
    assert outcome.having("PROBLEM") == ["control tokens", "vocabulary"]
    assert "<|call|> is not 200012" in outcome.text
    assert "2 of the 199998" in outcome.text


def test_a_tokenizer_that_is_missing_or_only_a_pointer(doctor, whole):
    (whole / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in doctor(whole).text
    (whole / "tokenizer.json").unlink()
    assert doctor(whole).having("PROBLEM") == ["files"]


def test_what_cannot_be_checked(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "model.gguf").touch()
    for arguments, words in [
        ([tmp_path], "has no config.json"),
        ([tmp_path / "model.gguf"], "is a file"),
        ([tmp_path / "absent"], "is not a folder"),
        (["localhost:8000"], "starts with http://"),
        (["someone/something"], "the hub did not give"),
        ([""], "is empty"),
        ([tmp_path, "--model", "x"], "--model is for a server"),
    ]:
        outcome = doctor(*arguments)
        assert outcome.status == 2
        assert words in outcome.text
