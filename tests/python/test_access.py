"""Keys, origins and TLS, on both protocols."""

import os
import re
import ssl
import subprocess

import grpc
import httpx
import ollama
import openai
import pytest
import vivad
from conftest import FIXTURES, ROOT, TINY_EMBEDDER, TINY_LLM, VIVAD
from routes import INFERENCE, METHODS, SOCKETS, http_calls, rpc

OPEN = ["/", "/healthz", "/readyz"]
REFLECTION = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ["v1", "v1alpha"]]


@pytest.fixture(scope="module")
def locked(serve_for_module, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_bytes("# the backend\r\n first \r\n\r\nsecond".encode("utf-8-sig"))
    env = {"VIVAD_API_KEYS": "third, fourth", "VIVAD_ADMIN_KEYS": "boss"}
    return serve_for_module(f"server.api_keys_file = '{keys}'\n{TINY_LLM}{TINY_EMBEDDER}", env=env)


@pytest.fixture(scope="module")
def unlocked(serve_for_module):
    return serve_for_module(f"server.allowed_origins = ['https://HR.example/']\n{TINY_EMBEDDER}")


def complaint(*arguments):
    return subprocess.run([VIVAD, *arguments], check=False, capture_output=True, text=True).stderr


def test_the_list_of_routes_is_whole():
    source = "".join(path.read_text() for path in (ROOT / "crates/server/src/http").rglob("*.rs"))
    served = {path.replace("{*name}", "base") for path in re.findall(r'\.route\(\s*"([^"]+)"', source)}
    listed = [*SOCKETS, *(path for _, path, _ in http_calls(""))]
    assert served - set(OPEN) == {re.sub("^/(v1|v2|api)", "", path) for path in listed}


@pytest.mark.parametrize("key", [None, "wrong", "firs", "# the backend"])
def test_no_route_but_health_answers_without_a_key(locked, key):
    headers = {"authorization": f"Bearer {key}", "x-api-key": key} if key else {}
    for method, path, options in [*http_calls("가"), ("GET", "/no/such", {}), ("POST", "/healthz/../api/tags", {})]:
        reply = httpx.request(method, locked.http + path, headers=headers, **options)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
        assert isinstance(reply.json()["error"], str if reply.url.path.startswith("/api/") else dict)
    assert {httpx.get(locked.http + path, headers=headers).status_code for path in OPEN} == {200}
    with grpc.insecure_channel(locked.grpc) as channel:
        assert {rpc(channel, path, key=key)[0] for path in [*METHODS, *REFLECTION, "/no/such"]} == {"UNAUTHENTICATED"}
        assert rpc(channel, "/grpc.health.v1.Health/Check", key=key)[0] == "OK"


@pytest.mark.parametrize("key", ["first", "second", "third", "fourth", "boss"])
def test_every_key_calls_the_models_and_only_an_admin_key_administers(locked, key):
    assert httpx.get(f"{locked.http}/v1/models", headers={"authorization": f"bearer {key}"}).status_code == 200
    with grpc.insecure_channel(locked.grpc) as channel:
        assert rpc(channel, INFERENCE + "Embed", key=key)[0] == "OK"
        admin = {rpc(channel, path, key=key)[0] for path in METHODS if "AdminService" in path}
    assert admin == {"OK" if key == "boss" else "PERMISSION_DENIED"}
    assert locked.call("embed", "가", env={"VIVAD_API_KEY": key})["embeddings"]
    assert key not in locked.log()


def test_keys_share_only_the_configs_prompts(serve, tmp_path):
    system = {"role": "system", "content": "면접관입니다. " * 10}
    (tmp_path / "system.txt").write_text(system["content"], "utf-8")
    server = serve(f"{TINY_LLM}prompts = [{{ system = '{tmp_path}/system.txt' }}]", env={"VIVAD_API_KEYS": "a, b, c"})
    messages = [system, {"role": "user", "content": "이력서 " * 30}]

    def over_http(key):
        client = openai.OpenAI(base_url=f"{server.http}/v1", api_key=key)
        usage = client.chat.completions.create(model="base", messages=messages, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    def over_grpc(key):
        with vivad.Client(server.grpc, api_key=key) as client:
            return client.generate(messages, max_tokens=1).usage.cached_tokens

    shared, own = over_http("a"), over_grpc("a")
    assert 0 < shared == over_http("b") == over_grpc("c") < own


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost.other.example"}, 403),
        ({"host": "other.example:8080"}, 403),
        ({"origin": "http://localhost:3000", "host": "localhost:8080"}, 200),
        ({"origin": "http://[::1]:3000", "host": "vivad"}, 200),
        ({"origin": "https://hr.example", "host": "hr.example"}, 200),
    ],
)
def test_without_a_key_only_local_and_listed_pages_are_served(unlocked, headers, status):
    reply = httpx.post(f"{unlocked.http}/api/embed", json={"model": "any", "input": "가"}, headers=headers)
    assert reply.status_code == status and ("allowed_origins" in reply.text) == (status == 403)
    assert ("access-control-allow-origin" in reply.headers) == (headers.get("origin") == "https://hr.example")


def test_grpcurl_works_by_reflection(locked):
    command = ["grpcurl", "-plaintext", "-H", "authorization: Bearer first", "-d", '{"texts": ["안녕하세요"]}']
    assert b'"values"' in subprocess.check_output([*command, locked.grpc, "vivad.v1.InferenceService/Embed"])


@pytest.mark.parametrize(
    ("setting", "arguments", "message"),
    [
        ("", ["--grpc=0.0.0.0:0"], "allow_unauthenticated"),
        ("", ["--http=[::]:0"], "allow_unauthenticated"),
        ("server.api_keys_file = 'empty'", [], "has no key"),
        ("server.admin_keys_file = 'absent'", [], "cannot read"),
        ("server.api_keys_file = 'spaced'", [], "line 2: a key is ASCII"),
        ("server = { api_keys_file = 'one', admin_keys_file = 'one' }", [], "also among"),
        ("server.tls = { cert = 'one', key = 'one' }", [], "as PEM"),
    ],
)
def test_a_setup_that_would_leave_the_server_open_does_not_start(tmp_path, setting, arguments, message):
    config = f"{setting}\n{TINY_EMBEDDER}"
    for name, text in {"empty": "# none\n", "spaced": "a\nmy secret", "one": "secret", "models.toml": config}.items():
        (tmp_path / name).write_text(text)
    arguments = arguments if "grpc" in str(arguments) else ["--grpc=127.0.0.1:0", *arguments]
    env = os.environ | {"VIVAD_API_KEYS": ""}
    ended = subprocess.run(
        [VIVAD, "serve", *arguments], cwd=tmp_path, env=env, check=False, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 1 and message in ended.stderr and "secret" not in ended.stderr


def test_tls_covers_both_protocols(serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=vivad -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-addext", "basicConstraints=CA:FALSE", "-keyout", key, "-out", cert], check=True)
    server = serve(f"server.tls = {{ cert = '{cert}', key = '{key}' }}\n{TINY_EMBEDDER}{TINY_LLM}")
    assert httpx.get(f"{server.http}/readyz", verify=ssl.create_default_context(cafile=cert)).text == "ok\n"
    assert server.call("embed", "가", "--ca", cert)["embeddings"]
    with grpc.secure_channel(server.grpc, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
        assert rpc(channel, INFERENCE + "Embed")[0] == "OK"
    with grpc.insecure_channel(server.grpc) as channel:
        assert rpc(channel, INFERENCE + "Embed")[0] == "UNAVAILABLE"
    with pytest.raises(httpx.TransportError):
        httpx.get(server.http.replace("https", "http") + "/readyz")
    trust = ssl.create_default_context(cafile=cert)
    client = openai.OpenAI(
        base_url=f"{server.http}/v1", api_key="-", http_client=openai.DefaultHttpxClient(verify=trust)
    )
    assert client.models.list().data and ollama.Client(server.http, verify=trust).list().models
    judge = ["eval", "run", FIXTURES / "stored/cases.jsonl", "-o", tmp_path / "run", "--max-tokens=1"]
    judge += [f"--url={server.http}", "--model=base"]
    assert "certificate" in complaint(*judge) and not complaint(*judge, "--ca", cert)
    assert "--ca" in complaint("status", f"--server=https://{server.grpc}")
    assert "https://" in complaint("status", f"--server={server.grpc}")


def test_a_command_says_what_it_lacks_to_reach_a_server(locked, tiny):
    assert "VIVAD_API_KEY" in complaint("status", f"--server={locked.grpc}")
    assert "gRPC port" in complaint("status", f"--server={tiny.http}")
