"""The install checks, with packages' metadata put in front of the real ones."""

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, version):
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_this_install_is_fine(doctor):
    outcome = doctor()
    assert (outcome.status, outcome.having("ok")) == (
        0,
        ["versions", "Harmony package", "environment"],
    )


@pytest.mark.parametrize(("name", "version"), [("vllm", "0.32.0"), ("xgrammar", "0.2.7")])
def test_a_version_out_of_range(doctor, install, name, version):
    install(name, version)
    outcome = doctor()
    assert (outcome.status, outcome.having("PROBLEM")) == (1, ["versions"])
    assert f"{name} is at {version}" in outcome.text


def test_a_newer_vllm_is_judged_by_the_start_up_checks(doctor, monkeypatch):
    serving = pytest.importorskip("vllm.entrypoints.openai.chat_completion.serving")
    monkeypatch.setattr("harmony_guard.engines.vllm.compat.NEWEST", (0, 32))
    outcome = doctor()
    assert (outcome.status, outcome.having("warning")) == (0, ["versions"])
    assert "Every start-up check passes" in " ".join(outcome.text.split())

    monkeypatch.delattr(serving.OpenAIServingChat, "_create_chat_completion")
    outcome = doctor()
    assert (outcome.status, outcome.having("PROBLEM")) == (1, ["versions"])
    assert "OpenAIServingChat._create_chat_completion" in outcome.text


def test_a_local_build_is_in_range(doctor, install):
    install("vllm", "0.35.1.dev7+cu130")
    assert doctor().status == 0


def test_both_harmony_packages(doctor, install):
    install("openai-harmony", "0.0.8")
    outcome = doctor()
    assert (outcome.status, outcome.having("PROBLEM")) == (1, ["Harmony package"])


@pytest.mark.parametrize(
    ("variable", "value", "status", "word"),
    [
        ("HARMONY_GUARD_MODE", "gaurd", 1, "PROBLEM"),
        ("VLLM_PLUGINS", "", 0, "warning"),
        ("VLLM_USE_RUST_FRONTEND", "1", 0, "warning"),
    ],
)
def test_a_setting_in_the_way(doctor, monkeypatch, variable, value, status, word):
    monkeypatch.setenv(variable, value)
    outcome = doctor()
    assert (outcome.status, outcome.having(word)) == (status, ["environment"])
    assert variable in outcome.text
