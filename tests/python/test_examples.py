"""Runs the examples on the small profile's models. It checks structure and bindings, not the small model's wisdom."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, SMOLLM2, VIVAD

EXAMPLES = ROOT / "examples"
RESUME = (EXAMPLES / "data/resume.txt").read_text("utf-8")
# No example sends a frame, so the profile's ViT is left out.
SMALL = f"""
[speech]
model = 'openai/whisper-small'
[embedding]
model = 'sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2'
{SMOLLM2}
"""


def run(name, *arguments, exit_code=0, **options):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **options)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def server(serve_for_module):
    return f"--server={serve_for_module(SMALL).grpc}"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def quotes(quote, source):
    return quote is None or quote in " ".join(source.split())


def is_whole_lines(quote, source):
    """Each line of the résumé is one sentence or heading."""
    lines = [line for line in source.splitlines() if line]
    runs = {" ".join(lines[start:end]) for end in range(len(lines) + 1) for start in range(end)}
    return " ".join(quote.split()) in runs


def test_an_answer_is_compared_by_quotes_from_both_sides(server):
    result = json.loads(run("answer_against_resume", server).stdout)
    assert "payment system" in result["answer"]
    assert len(result["passages"]) == 2 and "결제 시스템" in result["passages"][0]
    assert all(passage in RESUME for passage in result["passages"])
    cited = {one["source"]: " ".join(one["sentence"].split()) for one in result["evidence"]}
    assert cited == {name: result["comparison"][f"{name}_quote"] for name in ("answer", "resume")}
    said, written = result["evidence"]
    assert said["sentence"] in result["answer"] and said["sentence"].endswith(".")
    assert is_whole_lines(written["sentence"], "\n".join(result["passages"]))
    assert 0 <= said["time_s"][0] < said["time_s"][1] and written["time_s"] is None
    assert result["comparison"]["verdict"] in ("일치", "불일치", "확인 필요") and len(result["follow_up"]) >= 5


@pytest.mark.parametrize(
    ("query", "applicant", "word"),
    [("결제 서버 개발", "A", "결제"), ("환자 간호", "B", "환자"), ("광고 기획", "C", "광고")],
)
def test_resumes_with_one_opening_are_told_apart_by_their_best_passage(server, query, applicant, word):
    rows = lines(run("search_resumes", server, query).stdout)
    assert sorted(row["applicant"] for row in rows) == ["A", "B", "C"] and "동의" not in rows[0]["passage"]
    assert rows[0]["applicant"] == applicant and word in rows[0]["passage"] and rows[0]["score"] > rows[1]["score"]


def test_the_chain_stores_each_step_and_leaves_the_decision_to_a_person(server, tmp_path):
    output = run("summary_chain", tmp_path / "steps.json", server).stdout
    record = json.loads((tmp_path / "steps.json").read_bytes())
    assert list(record) == ["summary", "evaluation", "total", "recommendation"]
    assert all("SmolLM2" in step["provenance"]["model"] for name, step in record.items() if name != "total")
    summary, criteria = record["summary"]["result"], record["evaluation"]["result"]
    assert summary["years"] in (None, 3, 2019) and quotes(summary["career_quote"], RESUME)
    assert all(quotes(criterion["evidence"], RESUME) for criterion in criteria.values())
    evidence = {f"/{name}/evidence": one["evidence"] for name, one in criteria.items() if one["evidence"]}
    sentences = record["evaluation"]["sentences"]
    assert {pointer: " ".join(sentence.split()) for pointer, sentence in sentences.items()} == evidence
    sentences = [*sentences.values(), *record["summary"]["sentences"].values()]
    assert sentences and all(is_whole_lines(sentence, RESUME) for sentence in sentences)
    total = runpy.run_path(EXAMPLES / "summary_chain.py")["total"]
    assert record["total"] == total(**{name: criterion["score"] for name, criterion in criteria.items()})
    assert record["recommendation"]["result"]["suggestion"] in output and output.endswith("담당자가 합니다.\n")


def test_the_scores_are_weighted_and_culture_has_a_floor_for_the_qualified():
    total = runpy.run_path(EXAMPLES / "summary_chain.py")["total"]
    assert [total(50, 0, 0), total(0, 100, 0), total(0, 0, 100), total(100, 100, 100)] == [30, 10, 30, 100]
    assert [total(69, 0, 10), total(70, 0, 10), total(70, 0, 80)] == [44.4, 57, 66]


def test_a_later_failure_keeps_the_summary(server, tmp_path):
    (tmp_path / "resume").write_text("지원자 B\n신입 개발자입니다.", "utf-8")
    (tmp_path / "posting").write_text("문맥보다 긴 공고 " * 1000, "utf-8")
    done = run("summary_chain", "steps.json", server, "--resume=resume", "--posting=posting", cwd=tmp_path, exit_code=1)
    record = json.loads((tmp_path / "steps.json").read_bytes())
    assert "INVALID_ARGUMENT" in done.stderr and list(record) == ["summary"]
    assert record["summary"]["result"]["years"] is None


def chat(server, typed, *arguments):
    output = run("tool_chat", server, "--max-tokens=60", *arguments, input=typed).stdout
    return output, [
        (name, json.loads(result)) for name, result in re.findall(r"^도구: (\w+) (.*)", output, re.MULTILINE)
    ]


def test_a_read_runs_at_once_and_users_share_the_fixed_prompt(server):
    output, [(name, result), *_] = chat(server, "/get_application 12번\n")
    assert (name, result["stage"]) == ("get_application", "서류") and "확인:" not in output.split("도구:")[0]
    output, _ = chat(server, "안녕\n", "--user=담당자 B")
    cached, prompt = map(int, re.match(r"캐시: (\d+)/(\d+)", output).groups())
    assert 0.8 * prompt < cached < prompt


@pytest.mark.parametrize(("typed", "written"), [("y\n", True), ("아니요\n", False), ("", False)])
def test_a_write_needs_a_yes(server, typed, written):
    output, [(name, result), *_] = chat(server, f"/change_stage 12번을 면접으로\n{typed}")
    assert name == "change_stage" and output.index("진행할까요?") < output.index("도구:")
    assert result["stage"] != "서류" if written else list(result) == ["error"]


def test_each_posting_is_dropped_cleaned_or_left_for_a_person(server, tmp_path):
    run("clean_and_validate", tmp_path, server)
    dropped, clean, review = (
        {row["id"]: row for row in lines((tmp_path / f"{name}.jsonl").read_text("utf-8"))}
        for name in ("dropped", "clean", "review")
    )
    assert {id: row["reason"] for id, row in dropped.items()} == {
        "p3": "너무 짧음",
        "p4": "중복",
        "p5": "한국어가 아님",
    }
    assert sorted([*clean, *review]) == ["p1", "p2", "p6"]
    for row in (clean | review).values():
        assert all(quotes(words, row["text"]) for words in [row["posting"]["title"], *row["posting"]["skills"]])
        assert row["posting"]["title"] in row["sentences"]["/title"] and quotes(row["sentences"]["/title"], row["text"])
        assert (len(row["failures"]) == 3) == (row["id"] in review) and all(row["failures"])
    assert all(row["posting"]["min_years"] == {"p1": 3, "p2": None}[id] for id, row in clean.items())
    # No record of a posting that asks for 50 years can meet the rules.
    assert all("경력" in reasons[0] for reasons in review["p6"]["failures"])


def test_an_adapter_gains_goes_live_and_its_rollback_is_a_regression(tmp_path):
    path = f"{Path(shutil.which(VIVAD)).absolute().parent}{os.pathsep}{os.environ['PATH']}"
    # PyTorch's threads spin by default, which makes training many times slower on a busy machine.
    env = os.environ | {"PATH": path, "OMP_WAIT_POLICY": "PASSIVE"}
    output = run("adapter_round_trip", tmp_path / "trip", env=env).stdout
    start, before, candidate, forward, live, back, after, backward = lines(output)
    assert [event["serving"] for event in (start, live, back)] == ["base", "stages", "base"]
    gain = candidate["passed"] - before["passed"]
    assert gain >= candidate["cases"] / 2 and after["passed"] == before["passed"]
    assert (forward["exit"], forward["improvements"], forward["regressions"]) == (0, gain, 0)
    assert (backward["exit"], backward["improvements"], backward["regressions"]) == (1, 0, gain)
