"""Holds the files of deploy/ to the real server, and to each other. deploy/check runs their own validators."""

import json
import re
import subprocess
import tomllib
from collections import defaultdict
from urllib.request import urlopen

import pytest
import vivad
from conftest import FIXTURES, ROOT, TINY_LLM, VIVAD, WHISPER_TINY

DEPLOY = ROOT / "deploy"
CONFIGS = ["config/models.toml", "kubernetes/models.toml"]


def read(name):
    return (DEPLOY / name).read_text(encoding="utf-8")


def plan(*arguments):
    return json.loads(subprocess.check_output([VIVAD, "plan", "--json", *arguments], timeout=120))


@pytest.fixture(scope="module")
def t4_plan():
    return plan("--profile=t4")


@pytest.mark.parametrize("config", CONFIGS)
def test_a_shipped_config_has_the_t4_profiles_plan(config, t4_plan):
    assert plan(f"--config={DEPLOY / config}") == t4_plan


@pytest.mark.parametrize(
    ("config", "supervisor", "key"),
    [
        ("config/models.toml", "compose.yaml", "stop_grace_period: "),
        ("kubernetes/models.toml", "kubernetes/vivad.yaml", "terminationGracePeriodSeconds: "),
        ("../models.toml", "vivad.service", "TimeoutStopSec="),
    ],
)
def test_no_supervisor_kills_a_server_that_is_still_draining(config, supervisor, key):
    server = tomllib.loads(read(config))["server"]
    grace_s = int(re.search(rf"{key}(\d+)", read(supervisor))[1])
    assert grace_s > server.get("linger_seconds", 0) + server.get("drain_seconds", 30)


def test_the_autoscaler_reads_what_the_rules_record():
    wanted = re.findall(r'metric: { name: "(.+)" }', read("kubernetes/autoscaling.yaml"))
    assert wanted and sorted(wanted) == sorted(re.findall(r"record: (\S+)", read("prometheus/rules.yml")))


@pytest.fixture
def labels(data, serve):
    """For each metric of a server that has done some of everything, the (label, value) pairs that it has."""
    adapter = f"[llm.adapters]\nchat = '{FIXTURES}/qwen3/all'\n"
    server = serve(f"[server]\nmax_interviews = 1\n{WHISPER_TINY}{TINY_LLM}{adapter}")
    with vivad.Client(server.grpc, retries=0, timeout_s=60) as client, client.interview() as interview:
        with pytest.raises(vivad.BusyError), client.interview():
            pass
        client.generate("Hello", max_tokens=4)
        interview.send_audio(ROOT / "crates/cli/samples/answer.opus")
        interview.finish()
        assert list(interview)
    with urlopen(f"{server.http}/metrics", timeout=60) as reply:
        samples = re.findall(r"^(vivad_\w+)(.*)", reply.read().decode(), re.MULTILINE)
    found = defaultdict(set)
    for name, rest in samples:
        found[name] |= set(re.findall(r'(\w+)="([^"]*)"', rest))
    return dict(found)


def test_every_metric_and_label_of_the_dashboard_and_the_rules_is_served(labels):
    targets = [target for panel in json.loads(read("grafana/vivad.json"))["panels"] for target in panel["targets"]]
    queries = [f"{target['expr']} {target['legendFormat']}" for target in targets]
    queries += [line for line in read("prometheus/rules.yml").splitlines() if "vivad_" in line]
    assert len(queries) > len(targets) > 0

    for query in queries:
        # Prometheus adds `instance` itself.
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query))))
        shown = (grouped | set(re.findall(r"{{(\w+)}}", query))) - {"instance"}
        selectors = re.findall(r"(vivad_\w+)({[^}]*})?", query)
        assert selectors, query
        for name, matchers in selectors:
            assert name in labels, query
            assert shown <= {label for label, _ in labels[name]}, query
            assert set(re.findall(r'(\w+)="([^"]*)"', matchers)) <= labels[name], query
