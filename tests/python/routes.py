"""A valid call for every route of both protocols, around a text of the caller's choice."""

import base64
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
from conftest import FIXTURES, ROOT
from google.protobuf import descriptor_pb2, json_format, message_factory
from grpc_tools import protoc


def load_proto():
    with TemporaryDirectory() as folder:
        path = Path(folder, "set")
        assert protoc.main(["protoc", f"-I{ROOT}/proto", f"-o{path}", "vivad/v1/vivad.proto"]) == 0
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
    classes = message_factory.GetMessages([file])
    return {
        f"/vivad.v1.{service.name}/{method.name}": classes[method.input_type[1:]]
        for service in file.service
        for method in service.method
    }


METHODS = load_proto()
INFERENCE = "/vivad.v1.InferenceService/"
# These take a WebSocket, so they are not among `http_calls`. test_realtime.py checks their keys and privacy.
SOCKETS = ["/v1/realtime"]


def rpc(channel, path, *messages, key=None):
    """The call's status. Each message is bytes, or in protobuf's JSON form."""
    messages = [
        one if isinstance(one, bytes) else json_format.ParseDict(one, METHODS[path]()).SerializeToString()
        for one in messages or [b""]
    ]
    try:
        list(channel.stream_stream(path)(iter(messages), metadata=[("authorization", f"Bearer {key}")] * bool(key)))
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def http_calls(text, audio=(FIXTURES / "audio/phrase.wav").read_bytes()):  # noqa: B008
    call = {"id": text, "function": {"name": "note", "arguments": json.dumps({"text": text})}}
    messages = [
        {"role": "user", "content": text},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]
    schema = {"type": "string", "x-quote-from": "cv"}
    parameters = {"type": "object", "properties": {"text": {"const": text}}, "required": ["text"]}
    tools = [{"function": {"name": "note", "description": text, "parameters": parameters}}]
    chat = {"model": "base", "messages": messages, "tools": tools, "sources": {"cv": text}}
    brief = {"format": schema, "options": {"num_predict": 80}}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": text}]},
        {"type": "function_call", "call_id": text, **call["function"]},
        {"type": "function_call_output", "call_id": text, "output": text},
    ]
    responses = {"model": "base", "instructions": text, "input": items, "max_output_tokens": 8, "cache_salt": text}
    responses["tools"] = [{"type": "function", **tools[0]["function"]}]
    blocks = [
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": text, "name": "note", "input": {"text": text}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": text, "content": text}]},
    ]
    anthropic = {"model": "base", "system": text, "messages": blocks}
    anthropic["tools"] = [{"name": "note", "description": text, "input_schema": parameters}]
    return [
        (
            "POST",
            "/v1/audio/transcriptions",
            {"files": {"file": (text, audio)}, "data": {"model": text, "prompt": text}},
        ),
        (
            "POST",
            "/v1/chat/completions",
            {"json": chat | {"max_tokens": 80, "tool_choice": {"function": {"name": "note"}}, "user": text}},
        ),
        ("POST", "/v1/chat/completions", {"json": chat | {"max_tokens": 8, "stream": True}}),
        ("POST", "/v1/responses", {"json": responses}),
        ("POST", "/v1/messages", {"json": anthropic | {"max_tokens": 8, "stop_sequences": [text]}}),
        ("POST", "/v1/messages/count_tokens", {"json": anthropic}),
        ("POST", "/v1/embeddings", {"json": {"model": text, "input": text}}),
        ("POST", "/v1/rerank", {"json": {"model": text, "query": text, "documents": [text, {"text": text}]}}),
        ("POST", "/v2/rerank", {"json": {"query": text, "documents": [text], "passages": True, "top_n": 1}}),
        ("POST", "/v1/features", {"json": {"crops": [{"image": base64.b64encode(text.encode()).decode()}]}}),
        ("GET", "/v1/models", {}),
        ("GET", "/v1/models/base", {}),
        ("POST", "/api/chat", {"json": chat | brief}),
        ("POST", "/api/generate", {"json": {"model": "base", "prompt": text, "sources": {"cv": text}} | brief}),
        ("POST", "/api/embed", {"json": {"model": text, "input": [text]}}),
        ("POST", "/api/embeddings", {"json": {"model": text, "prompt": text}}),
        ("GET", "/api/tags", {}),
        ("GET", "/api/ps", {}),
        ("POST", "/api/show", {"json": {"model": "base"}}),
        ("GET", "/api/version", {}),
        ("GET", "/metrics", {}),
    ]
