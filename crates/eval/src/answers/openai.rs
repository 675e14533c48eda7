//! Any server with OpenAI's chat API.

use super::{Attempt, Sampling, call};
use crate::{
    cases::{Call, Input, Message, Tool},
    judge::Output,
};
use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Certificate, Client, StatusCode, Url, header::RETRY_AFTER};
use serde_json::{Map, Value, json};
use std::time::Duration;

pub struct Endpoint {
    client: Client,
    url: Url,
    model: String,
    key: Option<String>,
    sampling: Sampling,
}

impl Endpoint {
    /// `url` may be the API's base, the route itself, or a bare host. `authority` is a PEM bundle of CA certificates,
    /// trusted in place of the system's.
    pub fn new(
        url: &str,
        model: String,
        key: Option<String>,
        authority: Option<&str>,
        sampling: Sampling,
    ) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.context("`--url` takes a URL such as http://127.0.0.1:8080/v1")?;
        let base = url.path().trim_end_matches('/').trim_end_matches("/chat/completions");
        url.set_path(&format!("{}/chat/completions", if base.is_empty() { "/v1" } else { base }));
        let mut client = Client::builder().connect_timeout(Duration::from_secs(10));
        if let Some(pem) = authority {
            client = client.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes())?);
        }
        Ok(Self { client: client.build()?, url, model, key, sampling })
    }

    /// The URL without its credentials and query, which may hold a key.
    fn plain_url(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }

    pub fn provenance(&self) -> Value {
        json!({"url": self.plain_url(), "model": self.model})
    }

    pub async fn ask(&self, input: &Input) -> Result<Attempt> {
        let mut request = self.client.post(self.url.clone()).json(&self.body(input));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let silent = |error: reqwest::Error| {
            anyhow!("{} does not answer: {}", self.plain_url(), anyhow!(error.without_url()).root_cause())
        };
        let response = request.send().await.map_err(silent)?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS {
            let delay = response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
            return Ok(Err(delay.map(Duration::from_secs)));
        }
        let reply: Value = serde_json::from_slice(&response.bytes().await.map_err(silent)?).unwrap_or_default();
        let choice = &reply["choices"][0];
        if !(status.is_success() && choice["message"].is_object()) {
            let said = reply["error"]["message"].as_str().or(reply["error"].as_str());
            bail!("{} answers {status}: {}", self.plain_url(), said.unwrap_or("the reply is not a chat completion"));
        }
        let functions = choice["message"]["tool_calls"].as_array().into_iter().flatten().map(|one| &one["function"]);
        Ok(Ok(Output {
            text: choice["message"]["content"].as_str().unwrap_or_default().into(),
            tool_calls: functions
                .map(|one| call(one["name"].as_str().unwrap_or_default().into(), one["arguments"].clone()))
                .collect(),
            cut_off: choice["finish_reason"] == "length",
        }))
    }

    fn body(&self, input: &Input) -> Value {
        let mut body = json!({
            "model": self.model, "messages": input.messages.iter().map(message).collect::<Value>(),
            "temperature": self.sampling.temperature, "max_completion_tokens": self.sampling.max_tokens,
        });
        if !input.tools.is_empty() {
            body["tools"] = input.tools.iter().map(tool).collect();
        }
        if let Some(schema) = &input.schema {
            body["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": unbound(schema)}});
        }
        body
    }
}

fn message(message: &Message) -> Value {
    let mut json = json!({"role": message.role, "content": message.content.as_deref().unwrap_or_default()});
    if !message.tool_call_id.is_empty() {
        json["tool_call_id"] = json!(message.tool_call_id);
    }
    if !message.tool_calls.is_empty() {
        let call = |one: &Call| json!({"id": one.id, "type": "function", "function": {"name": one.name, "arguments": one.arguments.to_string()}});
        json["tool_calls"] = message.tool_calls.iter().map(call).collect();
    }
    json
}

fn tool(tool: &Tool) -> Value {
    let parameters = tool
        .parameters
        .as_ref()
        .map_or(json!({"type": "object", "properties": {}, "additionalProperties": false}), unbound);
    json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": parameters}})
}

/// The schema without its bindings, because OpenAI's API has no sources to bind a value to.
fn unbound(schema: &Map<String, Value>) -> Value {
    fn inner(value: &Value) -> Value {
        match value {
            Value::Object(map) => unbound(map),
            Value::Array(items) => items.iter().map(inner).collect(),
            other => other.clone(),
        }
    }
    let kept = schema
        .iter()
        .filter(|(key, _)| !["x-quote-from", "x-quote-unit", "x-number-from", "x-number-unit"].contains(&key.as_str()));
    kept.map(|(key, value)| (key.clone(), inner(value))).collect()
}
