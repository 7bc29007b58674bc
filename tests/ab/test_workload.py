import json
from collections import Counter

import pytest

from harmony_guard.ab.builtin import builtin_workload
from harmony_guard.ab.plan import Arm, Run, Settings
from harmony_guard.ab.workload import Case, ask, read_workload
from harmony_guard.errors import CommandError

PROMPTS = ["[urgent] Weather in Zürich?", "# of jars\u2028on the shelf?"]
REQUESTS = [ask(prompt) for prompt in PROMPTS]
GOOD = json.dumps(REQUESTS[0])


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


LAYOUTS = {
    "lines.jsonl": lines(REQUESTS),
    "lines.txt": lines(REQUESTS),
    "array.json": json.dumps(REQUESTS, indent=2),
    "array": json.dumps(REQUESTS),
    "flat.json": json.dumps(REQUESTS, indent=0),
    "documents.json": "\n".join(json.dumps(request, indent=2) for request in REQUESTS),
    "responses.jsonl": lines({"input": prompt, "store": False} for prompt in PROMPTS),
    "strings.json": json.dumps(PROMPTS),
    "batch.jsonl": lines({"custom_id": "a", "body": r | {"model": "m"}} for r in REQUESTS),
    "prompts.jsonl": lines({"prompt": prompt} for prompt in PROMPTS),
    "prompts.txt": "\n\n".join(PROMPTS),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="w.jsonl", **options):
        (tmp_path / name).write_text(text, **options)
        return read_workload(str(tmp_path / name))

    return read


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_every_layout_gives_the_same_requests(read, name, encoding, newline):
    cases = read(LAYOUTS[name], name, encoding=encoding, newline=newline)
    assert cases == [Case(request) for request in REQUESTS]


def test_a_request_is_read_as_a_server_reads_it(read):
    custom = {"id": "c", "type": "custom", "custom": {"name": "f", "input": "x"}}
    said = {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "Hm."}]}
    history = [said | {"tool_calls": [custom]}, {"role": "tool", "content": "Done."}]
    request = {"messages": history, "structured_outputs": {"choice": ["yes"]}}
    [case] = read(json.dumps(request | {"max_completion_tokens": 64, "max_tokens": 8}))
    assert case.request == request | {"max_tokens": 64}
    assert case.spec.to_dict()["response_format"] == {"type": "choice", "choice": ["yes"]}


def test_fields_that_the_run_sets_are_dropped_and_the_rest_kept(read):
    logged = {"model": "m", "n": 3, "seed": 1, "stream": True, "include_reasoning": False}
    logged |= {"max_completion_tokens": 64.0, "top_p": 0.9, "stop": None}
    line = ask("Hi", **logged, group="chat", expect={"tool": None})
    assert read(lines([line])) == [
        Case(ask("Hi", max_tokens=64, top_p=0.9), "chat", {"tool": None})
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-1], "not valid JSON"),
        ("17", "expected a chat request"),
        ('{"text": "Hi"}', "`messages`"),
        ('{"input": "Hi", "previous_response_id": "r"}', "`previous_response_id`"),
        ('{"input": [{"type": "item_reference"}]}', "'item_reference'"),
        ('{"input": "Hi", "tools": [{"type": "web_search"}]}', "only functions"),
        ('{"prompt": "<|start|>user<|message|>Hi<|end|><|start|>assistant"}', "raw prompt"),
        ('{"format": 2, "request_id": "a"}', "upgrade harmony-guard"),
        ('{"messages": [{"role": "User", "content": "Hi"}]}', "needs a `role`"),
        ('{"messages": [{"role": "user"}]}', "needs `content`"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "text parts"),
        ('{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "`function`"),
        ('{"prompt": "Hi", "max_tokens": "64"}', "`max_tokens` must be a whole number"),
        ('{"prompt": "Hi", "temperature": NaN}', "NaN"),
        ('{"prompt": "Hi", "tools": [{}]}', "needs a function name"),
        ('{"prompt": "Hi", "expect": {"tool": "f"}}', "not in `tools`"),
        ('{"prompt": "Hi", "expect": "f"}', "`expect` must be"),
    ],
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(CommandError, match=r"w\.jsonl, line 3: ") as error:
        read(f"{GOOD}\n\n{line}\n{GOOD}\n")
    assert cause in str(error.value)


@pytest.mark.parametrize("place", range(3))
def test_bad_lines_can_be_skipped_and_hide_no_other(tmp_path, place):
    records = list(map(json.dumps, REQUESTS))
    records.insert(place, records[0][:40])
    (tmp_path / "lines").write_text("\n".join(records))
    skipped = []
    assert read_workload(str(tmp_path / "lines"), skipped) == [Case(r) for r in REQUESTS]
    assert len(skipped) == 1


def test_all_bad_lines_are_named_at_once(read):
    with pytest.raises(CommandError, match=r"(?s)line 2:.*line 11:.*and 2 more"):
        read(GOOD + "\n{}" * 12)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("w.json", f"[{GOOD},\n{GOOD},", "line 1: not valid JSON"),
        ("w.json", json.dumps(PROMPTS, indent=2)[:-2], "not valid JSON at line 3"),
        ("w.txt", f"requests\n{GOOD}", "line 1: not valid JSON"),
        ("w.jsonl", f"```json\n{GOOD}\n```", "line 1: not valid JSON"),
        ("w.txt", f"# Mine\n{json.dumps(REQUESTS, indent=2)}", "line 1: not valid JSON"),
        ("w.txt", f"INFO sent {GOOD}", "line 1: not valid JSON"),
        ("w.txt", "Hi\0\nBye\0", "holds NULs"),
        ("w.csv", "id,prompt\n1,Hi", "is a .csv file"),
        ("w.txt", '"What to ask"\t"Max. tokens"\nHi\t9', "has columns"),
        ("w.yaml", "- Hi\n- Bye", "is a .yaml file"),
        ("w.RTF", "{\\rtf1\\ansi\nHi\\par}", "is a .rtf file"),
        ("w", "{\\rtf1\\ansi\nHi\\par}", "not valid JSON"),
        ("w.md", "# Prompts\n\n1. Hi", "is a .md file"),
        ("w.txt", "\n \n", "holds no requests"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(read, name, text, cause):
    with pytest.raises(CommandError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    "text",
    [
        "Sort 3,1,2\nSort 9,7,8",
        'Explain\n{"a": 1}',
        "{\\bf x} means what?",
        "Align a\tb\nWhy?",
        "Hello, world\nGood morning, Oslo",
        "Compute gcd(12,18)\nCompute gcd(4,6)",
        "Double 1,000\nHalve 2,000",
        "Quick question, what time is it\nThanks, bye",
        "Sort pear,apple.\nSort fig,date.",
        "Question, what is it?\nThanks, bye",
        "red,green\nWhat is a jar",
        "What is a jar?\nName a lid\nSort pear,apple\nSort fig,date",
    ],
)
def test_prompts_with_commas_are_no_table(read, text):
    assert read(text, "w.txt") == [Case(ask(line)) for line in text.split("\n")]


def test_the_builtin_workload_is_a_valid_file_with_even_groups(read):
    cases = builtin_workload()
    assert read(lines(c.request | {"group": c.group, "expect": c.expect} for c in cases)) == cases
    assert list(Counter(case.group for case in cases).values()) == [8] * 9


def test_a_sweep_crosses_every_case_with_every_value_and_can_be_extended():
    settings = Settings("m", temperature=[0.5, 1.0], max_tokens=[8, 16, 32])
    cases = [Case(ask(str(number), max_tokens=99)) for number in range(5)]
    trials = Run(settings, [Arm.OFF], len(cases) * len(settings.sweep), "w", cases).trials
    cells = {(id(t.case), t.request["temperature"], t.request["max_tokens"]) for t in trials}
    assert len(cells) == len({trial.request["seed"] for trial in trials}) == 30
    assert Run(settings, [Arm.OFF], 70, "w", cases).trials[:30] == trials


def test_a_data_set_row_is_not_sent_without_its_instruction(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"instruction": "Count jars.", "input": ""}')
    with pytest.raises(CommandError, match="line 1: no API reads `instruction`"):
        read_workload(str(tmp_path / "rows.jsonl"))
