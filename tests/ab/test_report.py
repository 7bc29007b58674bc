import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harmony_guard.ab import summary
from harmony_guard.ab.plan import Arm, Run, Settings
from harmony_guard.ab.report import Axis
from harmony_guard.ab.results import Results
from harmony_guard.ab.samples import choose_samples
from harmony_guard.ab.store import Store
from harmony_guard.ab.workload import Case, ask
from harmony_guard.cli import main
from tests.ab.helpers import ANSWER, BAD_CHANNEL, THINK, outcome, results, words

STORED = Path(__file__).parent / "format-1"
"""Written by the first release. Every later one must open it: never regenerate it."""

MARKUP = '</pre></title><script>document.title=1</script><img src=x onerror="x()">{{7*7}}[/b]'
CONTROLS = "\x1b[2J\u202e"


def compared(malformed, total, turn=BAD_CHANNEL):
    run = Run(Settings("m"), [Arm.OFF, Arm.GUARD], total, "w", [Case(ask("Hi"))])
    outcomes = {
        (arm, n): outcome(turn if arm is Arm.OFF and n < malformed else ANSWER, "Hello there.")
        for arm in run.arms
        for n in range(total)
    }
    return Results(run, outcomes)


def test_a_run_in_format_1_is_rebuilt(tmp_path, capsys):
    out = shutil.copytree(STORED, tmp_path / "out")
    assert main(["ab", "--rebuild", str(out)]) == 0
    found = results(out)
    counts = {
        name: [arm[field] for field in ("requests", "malformed", "broken", "right_arguments")]
        for name, arm in found["arms"].items()
    }
    assert (found["format"], counts) == (1, {"off": [6, 4, 2, 2], "guard": [6, 0, 0, 2]})
    assert found["arms"]["guard"]["against_baseline"]["malformed"]["p_value"] == 0.125
    assert found["arms"]["off"]["malformed_by"]["temperature"]["0.5"]["count"] == 2
    assert "say nothing about gpt-oss" in words(capsys.readouterr().out)
    assert "say nothing about gpt-oss" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", '{"format": 2}', "upgrade harmony-guard"),
        ("outcomes.jsonl", '{"format": 2}', "upgrade harmony-guard"),
        ("run.json", '{"format": 1, "sett', "is damaged"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(tmp_path, capsys, name, text, message):
    out = shutil.copytree(STORED, tmp_path / "out")
    (out / name).write_text(text)
    assert main(["ab", "--rebuild", str(out)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("malformed", "total", "sentence"),
    [
        (10, 100, "10.0% in off, 0% in guard. That is -10.0 points"),
        (2, 200, "too small to tell that from chance (paired p = 0.5): it would take about 783"),
        (0, 100, "100 turns put its true rate below 3.7%"),
        (0, 100, "too small to rule out a rate of 1%"),
    ],
)
def test_the_findings_claim_no_more_than_the_sample_shows(malformed, total, sentence):
    assert sentence in " ".join(summary.findings(compared(malformed, total)))


def test_a_fault_is_marked_in_place_in_a_long_turn():
    turn = BAD_CHANNEL.replace("A private", "word " * 500)
    (sample,) = choose_samples(compared(3, 3, turn), limit=5)
    broken, guarded = sample.turns
    marked = "".join(piece.text for piece in broken.pieces if piece.at_fault)
    assert marked == "<|start|>assistant<|channel|>comment<|message|>"
    assert [p.text for p in broken.pieces if p.kind == "fault"] == ["bad_header"]
    assert sum(len(piece.text) for piece in broken.pieces) < 500
    assert "".join(piece.text for piece in guarded.pieces) == ANSWER


@pytest.mark.parametrize(("most", "top"), [(0, 0.01), (0.0004, 0.0004), (0.085, 0.1), (1, 1)])
def test_an_axis_ends_at_a_round_rate(most, top):
    assert Axis([most]).ticks[-1] == pytest.approx(top)


@pytest.fixture
def awkward(tmp_path):
    """A stored run in which every text from outside is markup, controls and one long word."""
    text = MARKUP + CONTROLS + "w" * 150
    settings = Settings(text, text, temperature=[0.5, 1.0], max_tokens=[64, 128])
    run = Run(settings, list(Arm), 8, text, [Case(ask(text + "\ud800"), text)], engine=text)
    store = Store(tmp_path)
    store.begin(run)
    turn = f"{THINK}<|channel|>comment<|message|>{MARKUP}{CONTROLS}<|return|>"
    for arm in Arm:
        for number in range(8):
            error = {"error": text, "status": 400} if number == 7 else {}
            got = outcome(ANSWER if arm is Arm.GUARD else turn, text, **error)
            store.add(arm, number, got)
    return tmp_path


def test_text_stays_text_on_the_terminal(awkward, capsys):
    assert main(["ab", "--rebuild", str(awkward)]) == 0
    printed = capsys.readouterr().out
    assert MARKUP.replace(" ", "") + r"\x1b[2J\u202e" in "".join(printed.split())
    assert not {"\x1b", "\u202e"} & set(printed)


FRAMES = """<iframe src="report.html" width="1200"></iframe><iframe src="report.html" width="360">
</iframe><output></output><script>
onload = () => document.querySelector("output").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    tags: [...new Set([...page.querySelectorAll("*")].map(element => element.localName))],
    links: [...page.querySelectorAll("[src], [href]")].map(element => element.href),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    turn: page.querySelector("pre").textContent,
    marked: [...page.querySelectorAll(".at-fault")].map(element => element.textContent).join(""),
    bars: [...page.querySelector(".by-arm").querySelectorAll("rect")].map(
      bar => bar.getBoundingClientRect().width / bar.parentNode.getBoundingClientRect().width),
    charts: [...page.querySelectorAll("figure h2")].map(element => element.textContent),
  })))
</script>"""


def test_the_page_in_a_browser(awkward, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    assert main(["ab", "--rebuild", str(awkward)]) == 0
    (awkward / "frames.html").write_text(FRAMES)
    command = [
        *(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path_factory.mktemp('chromium')}",
        *("--allow-file-access-from-files", "--dump-dom", (awkward / "frames.html").as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    desktop, phone = json.loads(html.unescape(re.search("<output>(.*)</output>", dom)[1]))
    for page in desktop, phone:
        assert not {"script", "img"} & set(page["tags"])
        assert page["links"] == ["data:,"]
        assert page["overflow"] == 0
        assert MARKUP + r"\x1b[2J\u202e" in page["turn"]
        assert page["marked"] == "<|start|>assistant<|channel|>comment<|message|>"
        assert page["bars"] == pytest.approx([1, 1, 1, 1, 0], abs=0.01)
        for factor in ("temperature", "max tokens", "fault kind"):
            assert f"Malformed turns by {factor}" in page["charts"]


def test_a_stored_value_of_the_wrong_type_is_named_or_counts_as_not_sent(tmp_path, capsys):
    shutil.copytree(STORED, out := tmp_path / "out")
    records = list(map(json.loads, (out / "outcomes.jsonl").read_text().splitlines()))
    records[0]["output_tokens"], records[1]["calls"] = "n/a", [{}]
    records[2]["content"] = "half a character: \ud83e"
    (out / "outcomes.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["ab", "--rebuild", str(out)]) == 0
    assert "incomplete: 2 of 12" in capsys.readouterr().out

    run = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(run | {"requests": None}))
    assert main(["ab", "--rebuild", str(out)]) == 2
    assert "requests: Input should be a valid integer" in capsys.readouterr().err
