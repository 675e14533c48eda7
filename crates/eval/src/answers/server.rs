//! A vivad server, over gRPC.

use super::{Attempt, Sampling, call};
use crate::{
    cases::{Call, Input, Message, Tool},
    judge::Output,
};
use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use std::time::Duration;
use tonic::Code;
use vivad_proto::{self as proto, Inference, generate_request::Constraint};

pub struct Server {
    pub provenance: proto::Provenance,
    client: Inference,
    sampling: Sampling,
}

impl Server {
    /// Records which weights the server uses now, so that a run cannot span an adapter switch, even if it is resumed.
    pub async fn pin(mut client: Inference, adapter: Option<String>, sampling: Sampling) -> Result<Self> {
        let messages = vec![proto::ChatMessage { role: "user".into(), content: ".".into(), ..Default::default() }];
        let probe =
            client.generate(proto::GenerateRequest { messages, adapter, max_tokens: 1, ..Default::default() }).await?;
        Ok(Self { provenance: probe.into_inner().provenance.unwrap_or_default(), client, sampling })
    }

    pub async fn ask(&self, input: &Input) -> Result<Attempt> {
        let request = proto::GenerateRequest {
            messages: input.messages.iter().map(message).collect(),
            adapter: Some(self.provenance.adapter.clone()),
            constraint: input.schema.as_ref().map(|schema| Constraint::JsonSchema(json!(schema).to_string())),
            tools: input.tools.iter().map(tool).collect(),
            sources: input.sources.clone(),
            sampling: Some(proto::Sampling {
                temperature: Some(self.sampling.temperature as f32),
                ..Default::default()
            }),
            max_tokens: self.sampling.max_tokens,
            priority: proto::Priority::Background.into(),
            ..Default::default()
        };
        let reply = match self.client.clone().generate(request).await {
            Ok(reply) => reply.into_inner(),
            Err(status) if status.code() == Code::ResourceExhausted => {
                let delay =
                    status.metadata().get("grpc-retry-pushback-ms").and_then(|ms| ms.to_str().ok()?.parse().ok());
                return Ok(Err(delay.map(Duration::from_millis)));
            }
            Err(status) => return Err(anyhow!("{} ({:?})", status.message(), status.code())),
        };
        ensure!(reply.provenance.as_ref() == Some(&self.provenance), "the server's weights changed during the run");
        let cut_off = reply.finish_reason() == proto::FinishReason::Length;
        let calls = reply.tool_calls.into_iter().map(|one| call(one.name, one.arguments_json.into()));
        Ok(Ok(Output { text: reply.text, tool_calls: calls.collect(), cut_off }))
    }
}

fn message(message: &Message) -> proto::ChatMessage {
    let call = |call: &Call| proto::ToolCall {
        id: call.id.clone(),
        name: call.name.clone(),
        arguments_json: call.arguments.to_string(),
    };
    proto::ChatMessage {
        role: message.role.clone(),
        content: message.content.clone().unwrap_or_default(),
        tool_calls: message.tool_calls.iter().map(call).collect(),
        tool_call_id: message.tool_call_id.clone(),
    }
}

fn tool(tool: &Tool) -> proto::Tool {
    let parameters_json = tool.parameters.as_ref().map(|schema| json!(schema).to_string()).unwrap_or_default();
    proto::Tool { name: tool.name.clone(), description: tool.description.clone(), parameters_json }
}
