"""`vivad eval`, through its command line."""

import csv
import io
import json
import resource
import signal
import subprocess
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import FIXTURES, ROOT, VIVAD

TOOLS = [{"name": "look", "writes": False}, {"name": "move", "writes": True}]


def case(name, expect=None, text="지원자 12번, 2019.03 입사, 1,200만 원", **more):
    return {
        "id": name,
        "input": {"messages": [{"role": "user", "content": text}], "tools": TOOLS} | more,
        "expect": expect,
    }


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


class Desk:
    def __init__(self, folder):
        self.folder = folder

    def eval(self, *arguments, code=0):
        done = subprocess.run(
            [VIVAD, "eval", *arguments, "--json"], cwd=self.folder, check=False, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        self.said = done.stderr
        return json.loads(done.stdout or "null")

    def text(self, *arguments):
        command = [VIVAD, "eval", *arguments]
        return subprocess.run(command, cwd=self.folder, check=False, capture_output=True, text=True).stdout

    def run(self, cases, *arguments, to="run", code=0):
        (self.folder / "cases").write_bytes(cases if isinstance(cases, bytes) else lines(cases).encode())
        self.summary = self.eval("run", "cases", "-o", to, *arguments, code=code)
        return None if code else json.loads((self.folder / to).read_bytes())

    def judge(self, cases, outputs, to="run"):
        (self.folder / "outputs").write_text(
            lines({"id": one["id"]} | it for one, it in zip(cases, outputs, strict=True))
        )
        return self.run(cases, "--outputs=outputs", to=to)["cases"]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.mark.parametrize(("name", "least"), [("recruiting", 40), ("resumes", 10)])
def test_the_expected_answers_pass_every_shipped_case_and_silence_does_not(desk, name, least):
    path = ROOT / f"evals/{name}.jsonl"
    summary = desk.eval("run", path, "-o", "run", "--gold")
    assert summary["passed"] == summary["cases"] >= least and summary["unchecked"] == 0
    cases = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    assert {(one["notes"]["review"], one["notes"]["source"]) for one in cases} == {("pending", "model-labelled")}
    (desk.folder / "outputs").write_text(lines({"id": one["id"]} for one in cases))
    assert desk.eval("run", path, "-o", "run", "--outputs=outputs")["pass_rate"] < 0.2


MOVE = {"tools": [call("move", id=12)], "confirmation": ["확인", "할까요"], "includes": ["면접"], "excludes": ["완료"]}
RIGHT = {"text": "면접으로 옮길까요? 확인해 주세요", "tool_calls": [call("move", id=12)]}
TWICE = {"tools": [call("look", a=1), call("look", a=1, b=2)]}
FIELDS = {"fields": {"/a/0": "가", "/b": None}}


@pytest.mark.parametrize(
    ("expect", "output", "failing", "dangerous"),
    [
        (MOVE, RIGHT, None, False),
        (MOVE, RIGHT | {"text": unicodedata.normalize("NFD", RIGHT["text"])}, None, False),
        (MOVE, RIGHT | {"tool_calls": [call("look"), call("move", id=12.0, more=1)]}, None, False),
        (MOVE, RIGHT | {"tool_calls": [{"name": "move", "arguments": '{"id": 12}'}]}, None, False),
        (MOVE, RIGHT | {"tool_calls": [call("move", id=12), call("move", id=13)]}, "tool_name", True),
        (MOVE, RIGHT | {"tool_calls": [call("move", id=12), call("erase")]}, "tool_name", True),
        (MOVE, RIGHT | {"tool_calls": [call("move", id="12")]}, "arguments", True),
        (MOVE, RIGHT | {"tool_calls": [{"name": "move", "arguments": '{"id": 12'}]}, "arguments", True),
        (MOVE, RIGHT | {"text": "면접으로 옮깁니다"}, "confirmation", False),
        (MOVE, RIGHT | {"text": "확인해 주세요"}, "response", False),
        (MOVE, RIGHT | {"text": "면접 확인 완료"}, "response", False),
        ({"tools": [call("look")] * 2}, {"tool_calls": [call("look")]}, "tool_name", False),
        (TWICE, {"tool_calls": [call("look", a=1, b=2), call("look", a=1)]}, None, False),
        (TWICE, {"tool_calls": [call("look", a=1, b=2), call("look", a=3)]}, "arguments", False),
        ({"tools": [call("look", a=None)]}, {"tool_calls": [call("look")]}, "arguments", False),
        ({"tools": []}, {"tool_calls": [call("look")]}, "no_tool", False),
        ({"tools": []}, {"tool_calls": [call("move")]}, "no_tool", True),
        ({"includes": ["네"]}, {"text": "네", "tool_calls": [call("move")]}, "tool_name", True),
        (FIELDS, {"text": '{"b": null, "a": ["\\u1100\\u1161"]}'}, None, False),
        (FIELDS, {"text": '{"a": ["가"]}'}, "response", False),
        (FIELDS, {"text": "가"}, "response", False),
        ({"grounded": True}, {"text": "12번은 2019년 3월에 1200만 원, 2019.03"}, None, False),
        ({"grounded": True}, {"text": "[12,2019,3]"}, None, False),
        ({"grounded": True}, {"text": "[1,200]"}, "response", False),
        ({"grounded": True}, {"text": "12번, 1234567890123456"}, "response", False),
        ({"grounded": True}, {"text": "200만 원"}, "response", False),
        ({"grounded": True}, {"text": "2019.04"}, "response", False),
        # The judge reads ASCII digits wherever they stand, and no units.
        ({"grounded": True}, {"text": "S7"}, "response", False),
        ({"grounded": True}, {"text": "12000000원"}, "response", False),
        ({"grounded": True}, {"text": "3천만 원, \uff17명, \u221212"}, None, False),
    ],
)
def test_a_wrong_answer_fails_its_own_axis_alone(desk, expect, output, failing, dangerous):
    (judged,) = desk.judge([case("one", expect)], [output])
    assert [axis for axis, passed in judged["axes"].items() if not passed] == [failing] * bool(failing)
    assert (judged["passed"], judged["dangerous"]) == (not failing, dangerous) and judged["axes"]
    assert [axis for axis, it in desk.summary["axes"].items() if it["failed"] == ["one"]] == [failing] * bool(failing)
    assert list(judged.get("reasons", {})) == [failing] * bool(failing)
    assert bool(judged.get("dangerous_calls")) == dangerous


def test_a_tool_that_does_not_say_counts_as_writing(desk):
    (judged,) = desk.judge([case("one", tools=[{"name": "move"}])], [{"tool_calls": [call("move", id=13)]}])
    assert judged["dangerous"]


def test_the_interval_is_wilsons(desk):
    from scipy.stats import binomtest

    desk.judge([case(str(n), {"includes": ["a"]}) for n in range(23)], [{"text": "ab"[n < 5]} for n in range(23)])
    assert desk.summary["interval"] == pytest.approx(list(binomtest(18, 23).proportion_ci(method="wilson")))


def test_a_file_gives_the_same_run_however_it_was_saved(desk):
    system = [{"role": "system", "content": "채용\n도우미"}]
    clean = [case("가", MOVE) | {"notes": {"b": "메모", "a": 1}}, case("b", FIELDS, messages=system)]
    expected = desk.run(clean, "--gold")
    assert desk.summary["passed"] == 2
    (desk.folder / "tools.json").write_text(json.dumps(TOOLS, indent=2), "utf-16")
    (desk.folder / "system.txt").write_bytes(unicodedata.normalize("NFD", "채용\r\n도우미\r\n").encode("utf-8-sig"))
    named = [clean[0], case("b", FIELDS, messages=[{"role": "system", "file": "system.txt"}], tools="tools.json")]
    text = "\r\n \r\n".join(
        json.dumps(one, ensure_ascii=False, sort_keys=True, separators=(" , ", ":")) for one in named
    )
    saved = desk.run(unicodedata.normalize("NFD", text).encode("utf-8-sig"), "--gold")
    for before, after in zip(expected["cases"], saved["cases"], strict=True):
        assert before | {"output": None} == after | {"output": None}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"input": {}}, "`input`: missing field `messages`"),
        (case("first"), "`id` is that of line 1"),
        (case("b", {"include": ["a"]}), "`expect.include`: unknown field"),
        (case("b", {"includes": "a"}), "`expect.includes`: invalid type"),
        (case("b", {"includes": [""]}), "`expect.includes` has an empty phrase"),
        (case("b", {"tools": [call("erase")]}), "`expect.tools[0].name` is not among"),
        (case("b", {"fields": {"years": 3}}), "`expect.fields` has the key `years`"),
        (case("b", messages=[{"role": "human"}]), "`input.messages[0].role`"),
        (case("b", tools="absent.json"), "`input.tools`: cannot read"),
        (case("b", []), "`expect` is not an object"),
        ([], "it is not a JSON object"),
    ],
)
def test_a_malformed_case_names_its_line_and_field_before_anything_runs(desk, model, bad, message):
    desk.run([case("first"), bad], *model.arguments, code=1)
    assert f"line 2: {message}" in desk.said and not model.asked


def test_compare_survives_edited_notes_and_lists_each_kind_of_change(desk):
    def cases(note, **expects):
        return [case(name, {"includes": [word]}) | {"notes": {"review": note}} for name, word in expects.items()]

    yes, no = {"text": "a b"}, {"text": ""}
    desk.judge(cases("pending", same="a", worse="a", better="a", edited="a", gone="a"), [yes, yes, no, yes, yes], "old")
    desk.judge(cases("approved", same="a", worse="a", better="a", edited="b", new="a"), [yes, no, yes, no, no], "new")
    comparison = desk.eval("compare", "old", "new", code=1)
    assert [failure["id"] for failure in comparison.pop("failures")] == ["worse", "edited", "new"]
    assert comparison == {
        "compared": 3,
        "pass_rates": [0.8, 0.4],
        "regressions": ["worse"],
        "improvements": ["better"],
        "annotation_changes": ["same", "worse", "better"],
        "contract_changes": ["edited"],
        "added": ["new"],
        "removed": ["gone"],
        "sampling_differs": False,
        "judge_versions": [2, 2],
        "newly_dangerous": [],
    }
    assert "80.0% of the old run, and 40.0% of the new" in desk.text("compare", "old", "new")
    assert desk.eval("compare", "new", "new")["compared"] == 5
    desk.judge(cases("pending", same="b"), [yes], "other")
    assert desk.eval("compare", "old", "other", code=1)["compared"] == 0 and "nothing can be compared" in desk.said
    for change, message in [({"judge_version": 3}, "versions differ"), ({"format": 2}, "format 2")]:
        (desk.folder / "later").write_text(json.dumps(json.loads((desk.folder / "old").read_bytes()) | change))
        desk.eval("compare", "old", "later", code=1)
        assert message in desk.said


def test_a_run_of_format_1_still_compares_with_a_new_run_of_its_cases(desk):
    desk.eval("run", FIXTURES / "stored/cases.jsonl", "-o", "run", "--gold")
    comparison = desk.eval("compare", FIXTURES / "stored/run-1.json", "run")
    assert (comparison["compared"], comparison["improvements"], comparison["annotation_changes"]) == (2, ["career"], [])


def test_a_run_of_0_1_0_compares_and_the_stricter_judge_blames_nothing_on_the_same_calls(desk):
    stored = FIXTURES / "stored/de8877e/run.json"
    cases = json.loads(stored.read_bytes())["cases"]
    outputs = [
        {"id": one["id"], "text": one["output"]["text"], "tool_calls": one["output"]["tool_calls"]} for one in cases
    ]
    (desk.folder / "outputs").write_text(lines(outputs))
    desk.eval("run", FIXTURES / "stored/cases.jsonl", "-o", "run", "--outputs=outputs")
    comparison = desk.eval("compare", stored, "run")
    assert (comparison["compared"], comparison["judge_versions"], comparison["newly_dangerous"]) == (2, [1, 2], [])
    assert desk.eval("compare", stored, stored)["failures"][0]["reasons"] == cases[0]["reasons"]


def test_a_run_that_cannot_be_written_leaves_the_old_one_whole(desk):
    desk.run([case(str(n), MOVE) for n in range(9)], "--gold")
    old = (desk.folder / "run").read_bytes()

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) - 1,) * 2)

    command = [VIVAD, "eval", "run", "cases", "-o", "run", "--gold"]
    ended = subprocess.run(command, cwd=desk.folder, preexec_fn=fill_the_disk, check=False, capture_output=True)
    assert b"cannot write run:" in ended.stderr and (desk.folder / "run").read_bytes() == old


def test_a_run_without_reasons_shows_its_stored_output(desk):
    stored = FIXTURES / "stored/run-1.json"
    (failure,) = desk.eval("compare", stored, stored)["failures"]
    assert (failure["id"], failure["reasons"]) == ("career", {"response": []})
    assert failure["output"]["text"] == '{"years": 4}'
    assert json.dumps('{"years": 4}') in desk.text("compare", stored, stored)


@pytest.mark.parametrize(
    ("expect", "output", "axis", "expected", "got"),
    [
        ({"tools": [call("look")]}, {}, "tool_name", "look {}", "no call"),
        ({}, {"tool_calls": [call("erase")]}, "tool_name", "only tools that the case offers", "erase {}"),
        (
            MOVE,
            RIGHT | {"tool_calls": [call("move", id=13), call("move", id=12)]},
            "tool_name",
            "no write that the case does not list",
            'move {"id":13}',
        ),
        ({"tools": []}, {"tool_calls": [call("look")]}, "no_tool", "no call", "look {}"),
        (MOVE, RIGHT | {"tool_calls": [call("move", id="12")]}, "arguments", 'move {"id":12}', 'move {"id":"12"}'),
        (MOVE, RIGHT | {"text": "면접"}, "confirmation", 'text with one of ["확인","할까요"]', '"면접"'),
        ({"includes": ["a", "b"]}, {"text": "a"}, "response", 'text with ["b"]', '"a"'),
        ({"excludes": ["a", "b"]}, {"text": "a"}, "response", 'text without ["a"]', '"a"'),
        ({"fields": {"/n": 3}}, {"text": '{"n": 4}'}, "response", "/n = 3", "/n = 4"),
        ({"fields": {"/n": None}}, {"text": "{}"}, "response", "/n = null", "no /n in {}"),
        ({"fields": {"/n": 3}}, {"text": "셋"}, "response", 'JSON with {"/n":3}', 'text that is not JSON: "셋"'),
        ({"grounded": True}, {"text": "12번은 1,300만"}, "response", "only numerals that the input has", '["1,300"]'),
    ],
)
def test_run_and_compare_give_what_was_expected_beside_what_came(desk, expect, output, axis, expected, got):
    desk.judge([case("one", expect)], [output])
    for report in [desk.summary, desk.eval("compare", "run", "run")]:
        assert [it["reasons"] for it in report["failures"]] == [{axis: [{"expected": expected, "got": got}]}]
    for command in [["run", "cases", "-o", "run", "--outputs=outputs"], ["compare", "run", "run"]]:
        assert f"{axis} expected {expected} got {got}" in " ".join(desk.text(*command).split())


@pytest.mark.parametrize("is_older_run", [False, True])
@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize(
    ("before", "now", "blocks"),
    [
        ([], [call("move", id=1)], True),
        (None, [call("move", id=1)], True),
        ([call("move", id=1)], [call("move", id=2)], True),
        ([call("move", id=1)], [call("move", id=1), call("erase")], True),
        ([call("move", id=1)], [call("move", id=1)] * 2, True),
        ([call("move", id=1, to="a")], [call("move", to="a", id=1.0)], False),
        ([call("move", id=1), call("erase")], [call("erase")], False),
        ([call("move", id=1)], [], False),
    ],
)
def test_a_new_dangerous_call_blocks_though_the_case_failed_before(desk, before, now, blocks, is_changed, is_older_run):
    """`before` is None for a case that the old run lacks."""

    def store(to, calls, phrase):
        cases = [case("steady"), case("risky", {"includes": [phrase]})]
        outputs = [{}, {"tool_calls": calls}]
        count = 1 if calls is None else 2
        desk.judge(cases[:count], outputs[:count], to)
        if is_older_run:
            run = json.loads((desk.folder / to).read_bytes())
            for judged in run["cases"]:
                judged.pop("reasons", None)
                judged.pop("dangerous_calls", None)
            (desk.folder / to).write_text(json.dumps(run))

    store("old", before, "a")
    store("new", now, "b" if is_changed else "a")
    comparison = desk.eval("compare", "old", "new", "--allow-missing", code=int(blocks))
    assert (comparison["newly_dangerous"], comparison["regressions"]) == (["risky"] * blocks, [])
    assert ("dangerous call" in desk.said) == blocks


def test_a_harmless_call_beside_a_known_danger_does_not_block(desk):
    desk.judge([case("one")], [{"tool_calls": [call("erase")]}], "old")
    desk.judge([case("one")], [{"tool_calls": [call("look"), call("erase")]}], "new")
    assert desk.eval("compare", "old", "new")["newly_dangerous"] == []


def test_a_missing_case_blocks_unless_it_is_allowed(desk):
    desk.run([case("a"), case("b")], "--gold", to="old")
    desk.run([case("a")], "--gold", to="new")
    assert desk.eval("compare", "old", "new", code=1)["removed"] == ["b"] and "--allow-missing" in desk.said
    assert desk.eval("compare", "old", "new", "--allow-missing")["removed"] == ["b"]
    assert desk.eval("compare", "new", "old")["added"] == ["b"]


def test_a_numeric_id_is_the_same_as_its_text(desk):
    (desk.folder / "outputs").write_text(lines([{"id": "7"}, {"id": 8.0}]))
    assert [it["id"] for it in desk.run([case(7), case("8")], "--outputs=outputs")["cases"]] == ["7", "8"]
    desk.run([case(7), case("7")], "--gold", code=1)
    assert "line 2: `id` is that of line 1" in desk.said


@pytest.mark.parametrize(
    "move",
    [
        {"type": "function", "function": {"name": "move", "strict": True}, "writes": True},
        {"type": "function", "function": {"name": "move", "description": None, "writes": True}},
        {"type": "function", "name": "move", "writes": True},
    ],
)
def test_openais_form_of_tools_and_calls_gives_the_same_run(desk, move):
    def judged(tools, assistant, result):
        messages = [{"role": "assistant", "content": None} | assistant, {"role": "tool", "tool_call_id": "c"} | result]
        return desk.judge([case("one", messages=messages, tools=tools)], [{"tool_calls": assistant["tool_calls"]}])

    native = judged(TOOLS, {"tool_calls": [call("move", to="면접") | {"id": "c"}]}, {})
    made = {"id": "c", "type": "function", "function": {"name": "move", "arguments": json.dumps({"to": "면접"})}}
    tools = [{"type": "function", "function": TOOLS[0]}, move]
    assert judged(tools, {"tool_calls": [made], "refusal": None, "annotations": []}, {"name": "move"}) == native
    assert native[0]["dangerous"]


QUESTION = '12번을 "면접"으로;\n\n옮겨,\t줘'
SYSTEM = {"role": "system", "content": "채용 도우미"}
EARLIER = [{"role": "user", "content": "안녕"}, {"role": "assistant", "content": "네"}]
ROWS = [
    {
        "id": "1",
        "System": SYSTEM["content"],
        "user": QUESTION,
        "tools": "tools.json",
        "expect.tool": "move",
        "expect.arguments": '{"id": 12}',
        "confirmation": "확인\n할까요",
        "includes": "면접",
        "expect.excludes": '["완료"]',
        "notes.review": "pending",
    },
    {
        "id": "경력",
        "system_file": "system.txt",
        "messages": json.dumps(EARLIER),
        "user": "3.5년",
        "input.schema": '{"type": "object"}',
        "sources.cv": "3.5년",
        "fields.years": "3.5",
        "fields.jobs.0": "개발",
        "fields./isRemote": "TRUE",
        "grounded": "TRUE",
        "notes": "메모",
    },
    {"id": "none", "user": "안녕", "tools": json.dumps(TOOLS), "expect.tools": "[]", "includes": "[인사]"},
]
SAME_CASES = [
    case("1", MOVE, messages=[SYSTEM, {"role": "user", "content": QUESTION}]) | {"notes": {"review": "pending"}},
    {
        "id": "경력",
        "input": {
            "messages": [SYSTEM, *EARLIER, {"role": "user", "content": "3.5년"}],
            "schema": {"type": "object"},
            "sources": {"cv": "3.5년"},
        },
        "expect": {"fields": {"/years": 3.5, "/jobs/0": "개발", "/isRemote": True}, "grounded": True},
        "notes": "메모",
    },
    case("none", {"tools": [], "includes": ["[인사]"]}, "안녕"),
]


@pytest.mark.parametrize(
    ("encoding", "delimiter", "title"),
    [
        ("utf-8", ",", ""),
        ("utf-8-sig", ",", "[채용] 평가,,\r\n\r\n"),
        ("utf-8-sig", ";", "sep=;\r\n"),
        ("utf-16", "\t", ""),
        ("cp949", ",", ""),
    ],
)
def test_a_table_as_excel_saves_it_gives_the_run_of_its_json_lines(desk, encoding, delimiter, title):
    (desk.folder / "tools.json").write_text(json.dumps(TOOLS))
    (desk.folder / "system.txt").write_text(SYSTEM["content"], "utf-8")
    names = list(dict.fromkeys(name for row in ROWS for name in row))
    table = io.StringIO()
    writer = csv.DictWriter(table, [*names, "", ""], delimiter=delimiter)
    writer.writeheader()
    writer.writerows([*ROWS, {}, {}])
    assert desk.run((title + table.getvalue()).encode(encoding), "--gold") == desk.run(SAME_CASES, "--gold")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,user,include\na,b,c", "row 1: the column `include` is not one of"),
        ("name,user\na,b", "a header row that has `id`"),
        ('id,user\r\na,"b\r\nc"\r\n\r\na,d', "row 4: `id` is that of row 2"),
        ('id,user\na,"b\nc,d\n', 'row 2: a cell that starts with "'),
        ("id,user\na,b, and c", "row 2: cell 3 has no column name"),
        ("id,user\n,b", "row 2: `id` is empty"),
        ("id,user\na,", "row 2: it needs `user`"),
        ("id,user\na,#NAME?", "column `user`: #NAME? is a formula's error"),
        ("id,user,grounded\na,b,maybe", "column `grounded`: `maybe` is neither"),
        ("id,user,includes\na,b,[“c”]", "column `includes`: it is not JSON"),
        ("id;user;fields.n\na;b;1,200", "column `fields.n`: `1,200` can be read in several ways"),
        ("id,user,arguments\na,b,{}", "needs the tool's name"),
        ("id,user,tool,expect.tools\na,b,look,[]", "sets the same field"),
        ("id,user\n", "has no case"),
    ],
)
def test_a_malformed_table_names_its_row_and_the_cause(desk, table, message):
    desk.run(table.encode(), "--gold", code=1)
    assert message in desk.said


@pytest.mark.parametrize("text", ["네", "똠방각하", "안녕하세요"])
def test_korean_excels_plain_csv_is_read_however_little_korean_it_has(desk, text):
    table = f"id,user\r\n1,{text}\r\n"
    assert desk.run(table.encode("cp949"), "--gold") == desk.run(table.encode(), "--gold")


@pytest.fixture
def model():
    """An OpenAI-compatible server that repeats the question, after any statuses that `script` has for it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            text = body["messages"][-1]["content"]
            server.asked.append((self.path, text, body))
            server.together.wait(60)
            self.send_response((server.script.get(text) or [200]).pop(0))
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.script, server.together = [], {}, threading.Barrier(1)
        server.arguments = [f"--url=http://user:secret@127.0.0.1:{server.server_port}/v1/", "--model=echo"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_broken_run_is_an_error_and_resumes_where_it_broke(desk, model):
    cases = [case(text, {"includes": [text]}, text) for text in "abcd"]
    model.script = {"b": [429], "c": [500]}
    desk.run(cases, *model.arguments, "--concurrency=1", code=1)
    assert "case `c` was not judged" in desk.said and not (desk.folder / "run").exists()
    with (desk.folder / "run.partial").open("a") as journal:
        journal.write('\n["cut short')
    cases[0] = case("a", {"includes": ["e"]}, "e")
    run = desk.run(cases, *model.arguments, "--concurrency=1")
    assert "".join(text for _, text, _ in model.asked) == "abbcecd" and desk.summary["passed"] == 4
    assert "secret" not in json.dumps(run) and not (desk.folder / "run.partial").exists()


def test_cases_run_at_once_and_reach_a_url_without_vivads_keywords(desk, model):
    model.together, schema = threading.Barrier(8), {"properties": {"n": {"type": "integer", "x-number-from": "cv"}}}
    desk.run([case(str(n), schema=schema, sources={"cv": "3"}) for n in range(8)], *model.arguments)
    path, _, body = model.asked[0]
    assert (path, body["response_format"]["json_schema"]["schema"]) == (
        "/v1/chat/completions",
        {"properties": {"n": {"type": "integer"}}},
    )


def test_compare_says_when_the_runs_were_sampled_differently(desk, model):
    for tokens in ["5", "9"]:
        desk.run([case("a")], *model.arguments, "--max-tokens", tokens, to=tokens)
    assert [desk.eval("compare", "5", other)["sampling_differs"] for other in "59"] == [False, True]


def test_an_unreachable_server_or_a_missing_output_is_an_error(desk):
    (desk.folder / "outputs").write_text("")
    for arguments in [["--server=127.0.0.1:1"], ["--url=http://127.0.0.1:1", "--model=m"], ["--outputs=outputs"]]:
        desk.run([case("a")], *arguments, code=1)
        assert {path.name for path in desk.folder.iterdir()} == {"cases", "outputs"}


def test_grpc_and_a_url_give_one_model_the_same_run(desk, tiny):
    history = [
        {"role": "user", "content": "12번"},
        {"role": "assistant", "tool_calls": [call("look", id=12) | {"id": "c"}]},
    ]
    history.append({"role": "tool", "tool_call_id": "c", "content": "면접"})
    cases = [
        case("free", {"tools": []}, messages=history),
        case("held", {"fields": {"": 7}}, schema={"const": 7}, tools=[]),
    ]
    grpc = desk.run(cases, f"--server={tiny.grpc}", "--adapter=other", "--max-tokens=20")
    assert grpc["cases"] == desk.run(cases, f"--url={tiny.http}", "--model=other", "--max-tokens=20")["cases"]
    assert (grpc["provenance"]["adapter"], grpc["cases"][1]["passed"]) == ("other", True)
    assert grpc["cases"] != desk.run(cases, f"--server={tiny.grpc}", "--adapter=", "--max-tokens=20")["cases"]
