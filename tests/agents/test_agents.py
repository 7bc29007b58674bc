"""The real agents finish a task on both hosts, while the model breaks the format in every turn."""

import json
from uuid import uuid4

import pytest

from harmony_guard.parsing.tokens import spell
from tests import servers
from tests.agents.launch import Agents
from tests.gateway import hosting

pytestmark = pytest.mark.agents

BEFORE, AFTER = "Helo, world\n", "Hello, world\n"
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
READ = ("functions.exec_command", {"cmd": "cat note.txt"})


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    return tmp_path_factory.mktemp("scripts")


@pytest.fixture(scope="module", params=["plugin", "gateway"])
def host(request, scripts):
    env = {"HARMONY_GUARD_TEST_SCRIPTS": str(scripts)}
    flags = ("--max-model-len", "24000", *(servers.GUARD if request.param == "plugin" else ()))
    with servers.start(*flags, env=env) as server:
        if request.param == "plugin":
            yield server
        else:
            with hosting.gateway(server.url) as gateway:
                yield gateway


@pytest.fixture
def agents(host, tmp_path):
    agents = Agents(host.url, tmp_path)
    (agents.project / "note.txt").write_text(BEFORE)
    return agents


@pytest.fixture
def task(scripts, tmp_path):
    """Words a task for which the model writes these calls and then the answer."""

    def task(*calls):
        endings = [*(call(*each) for each in calls), "<|channel|>final<|message|>Mended.<|return|>"]
        turns = [opening(number) + ending for number, ending in enumerate(endings)]
        xargs = servers.replay(*turns, replay_resumes=1, replay_slip=1)
        xargs |= {"record_prompt": str(tmp_path / "prompt.json"), "record_turn": len(calls)}
        (scripts / (name := uuid4().hex)).write_text(json.dumps(xargs))
        return f"Mend the typo in note.txt. [[script {name}]]"

    return task


@pytest.fixture
def work(host, agents, task, tmp_path):
    """Checks that an agent gets such a task done. Returns the last prompt."""

    def work(agent, *calls, **options):
        prevented = host.metric("harmony_guard_prevented_total")
        done = agent(task(*calls), **options)
        assert (done.returncode, "Mended." in done.stdout) == (0, True), done.stdout + done.stderr
        assert (agents.project / "note.txt").read_text() == AFTER
        assert host.metric("harmony_guard_prevented_total") - prevented == len(calls) + 1
        prompt = spell(json.loads((tmp_path / "prompt.json").read_text()))
        assert BEFORE.strip() in prompt.partition(opening(0))[2].partition(opening(1))[0]
        for number in range(len(calls)):
            assert opening(number) in prompt
        return prompt

    return work


def opening(number):
    """Reasoning and a preamble. The worker tries to leave out each `<|start|>`."""
    return (
        f"<|channel|>analysis<|message|>Thought {number}.<|end|><|start|>assistant"
        f"<|channel|>commentary<|message|>Step {number}.<|end|><|start|>assistant"
    )


def call(recipient, body):
    body = body if isinstance(body, str) else json.dumps(body)
    return f"<|channel|>commentary to={recipient}<|message|>{body}<|call|>"


def test_codex_at_its_defaults_edits_a_file_and_calls_an_mcp_server(agents, work):
    look_up = ("functions.mcp__docs__look_up", {"word": "olleH"})
    edit = ("functions.exec_command", {"cmd": f"printf '{AFTER}' > note.txt"})
    assert "The glossary spells it Hello." in work(agents.codex, READ, look_up, edit)


@pytest.mark.parametrize(
    "patch",
    [("functions.apply_patch", PATCH), ("apply_patch", {"patch": PATCH})],
    ids=["raw", "wrapped, with a bare name"],
)
def test_codex_applies_a_patch(agents, work, patch):
    assert "*** Update File: note.txt" in work(agents.codex, READ, patch, has_catalog=True)


def test_claude_code_edits_a_file(agents, work):
    path = {"file_path": str(agents.project / "note.txt")}
    edit = path | {"old_string": "Helo", "new_string": "Hello"}
    work(agents.claude, ("functions.Read", path), ("functions.Edit", edit))


def test_claude_code_knows_the_size_of_the_context(agents):
    assert "/ 65.5k" in agents.claude("/context").stdout


def test_opencode_edits_a_file(agents, work):
    path = {"filePath": str(agents.project / "note.txt")}
    edit = path | {"oldString": "Helo", "newString": "Hello"}
    work(agents.opencode, ("functions.read", path), ("functions.edit", edit))


def test_codex_knows_an_overflow(agents, task):
    fill = ("functions.exec_command", {"cmd": "seq 10000 13000"})
    done = agents.codex(task(*[fill] * 5))
    assert "ran out of room in the model's context window" in done.stderr


def test_claude_code_compacts_its_history_at_an_overflow(agents, task):
    files = [agents.project / name for name in "abcd"]
    for file in files:
        file.write_text(f"{file.name} {'so ' * 100}\n" * 50)
    reads = [("functions.Read", {"file_path": str(file)}) for file in files]
    done = agents.claude(task(*reads), "--output-format", "stream-json", "--verbose")
    assert '"compact_boundary"' in done.stdout


@pytest.mark.parametrize("way", ["whole", "streamed"])
@pytest.mark.parametrize(
    ("framework", "choice"),
    [
        *(("ai_sdk", provider) for provider in ("default", "stateless", "anthropic")),
        *(("pydantic_ai", api) for api in ("chat", "responses", "messages")),
    ],
)
def test_a_framework_runs_a_tool_loop(host, agents, task, tmp_path, framework, choice, way):
    def lost():
        return host.metric("harmony_guard_prompt_faults_total", kind="missing_item")

    before = lost()
    done = getattr(agents, framework)(task(("functions.look_up", {"word": "olleH"})), choice, way)
    assert (done.returncode, "Mended." in done.stdout) == (0, True), done.stdout + done.stderr
    prompt = spell(json.loads((tmp_path / "prompt.json").read_text()))
    assert "The glossary spells it Hello." in prompt and prompt.count("<|start|>user") == 1
    # By default the AI SDK only refers to past items, and these servers store none.
    assert (opening(0) in prompt, lost() - before) == (
        (False, 1) if choice == "default" else (True, 0)
    )
