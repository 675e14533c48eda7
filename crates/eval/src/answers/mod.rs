//! Where a run's answers come from.

mod gold;
mod openai;
mod server;

use crate::{
    cases::{Call, Case},
    json::typed,
    judge::Output,
    openai_form::flatten_calls,
    records::{json_lines, read_each},
};
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::HashMap, path::Path, time::Duration};
use vivad_proto::Inference;
use vivad_text::read_text;

/// The time limit for one case, including its retries.
const TIMEOUT: Duration = Duration::from_secs(900);
const TRIES: u32 = 6;

#[derive(Clone, Copy, Serialize)]
pub struct Sampling {
    pub temperature: f64,
    pub max_tokens: u32,
}

pub struct Answers {
    pub(crate) provenance: Value,
    pub(crate) sampling: Option<Sampling>,
    origin: Origin,
}

enum Origin {
    Server(Box<server::Server>),
    Url(openai::Endpoint),
    File(HashMap<String, Output>),
    Gold,
}

/// An output, or a busy server's refusal with the retry delay that it asked for, if any.
type Attempt = Result<Output, Option<Duration>>;

impl Answers {
    pub async fn server(client: Inference, adapter: Option<String>, sampling: Sampling) -> Result<Self> {
        let server = server::Server::pin(client, adapter, sampling).await?;
        Ok(Self {
            provenance: json!(server.provenance),
            sampling: Some(sampling),
            origin: Origin::Server(server.into()),
        })
    }

    pub fn url(
        url: &str,
        model: String,
        key: Option<String>,
        authority: Option<&str>,
        sampling: Sampling,
    ) -> Result<Self> {
        let endpoint = openai::Endpoint::new(url, model, key, authority, sampling)?;
        Ok(Self { provenance: endpoint.provenance(), sampling: Some(sampling), origin: Origin::Url(endpoint) })
    }

    pub fn file(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Line {
            id: String,
            text: Option<String>,
            tool_calls: Option<Vec<Call>>,
        }
        let records = json_lines(path, &read_text(path)?)?;
        let outputs = read_each(path, records, |mut value| {
            flatten_calls(&mut value, "/tool_calls");
            let Line { id, text, tool_calls } = typed(&value)?;
            let calls = tool_calls.into_iter().flatten().map(|one| call(one.name, one.arguments));
            Ok((id, Output { text: text.unwrap_or_default(), tool_calls: calls.collect(), cut_off: false }))
        })?;
        let provenance = json!({"outputs": path.display().to_string()});
        Ok(Self { provenance, sampling: None, origin: Origin::File(outputs.into_iter().collect()) })
    }

    pub fn gold() -> Self {
        Self { provenance: json!({"gold": true}), sampling: None, origin: Origin::Gold }
    }

    pub(crate) async fn answer(&self, case: &Case) -> Result<Output> {
        let trying = async {
            for tried in 0..TRIES {
                let attempt = match &self.origin {
                    Origin::Server(server) => server.ask(&case.input).await?,
                    Origin::Url(endpoint) => endpoint.ask(&case.input).await?,
                    Origin::File(outputs) => {
                        Ok(outputs.get(&case.id).context("the outputs have no line for it")?.clone())
                    }
                    Origin::Gold => Ok(gold::answer(&case.expect)),
                };
                match attempt {
                    Ok(output) => return Ok(output),
                    Err(delay) => tokio::time::sleep(delay.unwrap_or(Duration::from_secs(1 << tried))).await,
                }
            }
            bail!("the server was too busy {TRIES} times; lower `--concurrency`")
        };
        tokio::time::timeout(TIMEOUT, trying).await.with_context(|| format!("no answer came in {TIMEOUT:?}"))?
    }
}

/// Arguments may come as JSON in a string. If that is not JSON, the model got them wrong, and they stay a string.
fn call(name: String, arguments: Value) -> Call {
    let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
    Call { id: String::new(), name, arguments: parsed.unwrap_or(arguments) }
}
