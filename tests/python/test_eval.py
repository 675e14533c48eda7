"""`vivad eval`, through its command line."""

import json
import subprocess
import threading
import unicodedata
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import FIXTURES, ROOT, VIVAD

TOOLS = [{"name": "look"}, {"name": "move", "writes": True}]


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
        (MOVE, RIGHT | {"tool_calls": [call("move", id="12")]}, "arguments", False),
        (MOVE, RIGHT | {"tool_calls": [{"name": "move", "arguments": '{"id": 12'}]}, "arguments", False),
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
    ],
)
def test_a_wrong_answer_fails_its_own_axis_alone(desk, expect, output, failing, dangerous):
    (judged,) = desk.judge([case("one", expect)], [output])
    assert [axis for axis, passed in judged["axes"].items() if not passed] == [failing] * bool(failing)
    assert (judged["passed"], judged["dangerous"]) == (not failing, dangerous) and judged["axes"]
    assert [axis for axis, it in desk.summary["axes"].items() if it["failed"] == ["one"]] == [failing] * bool(failing)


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
    assert desk.eval("compare", "old", "new", code=1) == {
        "compared": 3,
        "regressions": ["worse"],
        "improvements": ["better"],
        "annotation_changes": ["same", "worse", "better"],
        "contract_changes": ["edited"],
        "added": ["new"],
        "removed": ["gone"],
        "sampling_differs": False,
        "judge_versions": [1, 1],
    }
    assert desk.eval("compare", "new", "new")["compared"] == 5
    desk.judge(cases("pending", same="b"), [yes], "other")
    assert desk.eval("compare", "old", "other", code=1)["compared"] == 0 and "nothing can be compared" in desk.said
    for change, message in [({"judge_version": 2}, "versions differ"), ({"format": 2}, "format 2")]:
        (desk.folder / "later").write_text(json.dumps(json.loads((desk.folder / "old").read_bytes()) | change))
        desk.eval("compare", "old", "later", code=1)
        assert message in desk.said


def test_a_run_of_format_1_still_compares_with_a_new_run_of_its_cases(desk):
    desk.eval("run", FIXTURES / "stored/cases.jsonl", "-o", "run", "--gold")
    comparison = desk.eval("compare", FIXTURES / "stored/run-1.json", "run")
    assert (comparison["compared"], comparison["improvements"], comparison["annotation_changes"]) == (2, ["career"], [])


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
