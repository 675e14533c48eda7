use super::{known, offsets, origin, priority, speech, unless_zero};
use crate::access::Caller;
use vivad_engine::{
    Citation, Constraint, Done, Error, Finish, GenerateRequest, Generated, Message, Piece, Result, Rules, Sampling,
    TokenLogprob, Tool, ToolCall, ToolChoice,
};
use vivad_proto::{self as proto, generate_request, generate_stream_response::Event};

pub fn request(request: proto::GenerateRequest, caller: Caller) -> Result<GenerateRequest> {
    let proto::Sampling { temperature, top_p, top_k, presence_penalty, seed, frequency_penalty, repetition_penalty } =
        request.sampling.unwrap_or_default();
    let constraint = request.constraint.map(|constraint| match constraint {
        generate_request::Constraint::JsonSchema(text) => Constraint::JsonSchema(text),
        generate_request::Constraint::Regex(text) => Constraint::Regex(text),
        generate_request::Constraint::LarkGrammar(text) => Constraint::Lark(text),
    });
    let tool =
        |tool: proto::Tool| Tool { name: tool.name, description: tool.description, parameters: tool.parameters_json };
    let mut read = GenerateRequest {
        messages: request.messages.into_iter().map(message).collect(),
        adapter: request.adapter,
        expected_adapter_digest: Some(request.expected_adapter_digest).filter(|digest| !digest.is_empty()),
        rules: Rules {
            constraint,
            tools: request.tools.into_iter().map(tool).collect(),
            tool_choice: tool_choice(request.tool_choice, request.tool_name)?,
            max_tool_calls: unless_zero(request.max_tool_calls),
            sources: request.sources,
            ..Rules::default()
        },
        sampling: Sampling {
            temperature,
            top_p,
            top_k,
            presence_penalty,
            frequency_penalty,
            repetition_penalty,
            repetition_window: None,
            seed,
        },
        max_tokens: unless_zero(request.max_tokens),
        stop: request.stop,
        think: request.think,
        max_reasoning_tokens: unless_zero(request.max_reasoning_tokens),
        logprobs: request.logprobs,
        priority: priority(request.priority)?,
        cache_salt: request.cache_salt,
        cache_owner: caller.0,
        continue_final_message: request.continue_final_message,
        ..GenerateRequest::default()
    };
    for (name, transcript) in request.transcript_sources {
        let segments: Vec<_> = transcript.segments.into_iter().map(speech::read_segment).collect();
        read.add_transcript(name, &transcript.text, &segments)?;
    }
    Ok(read)
}

fn message(proto::ChatMessage { role, content, tool_calls, tool_call_id }: proto::ChatMessage) -> Message {
    let call = |call: proto::ToolCall| ToolCall { id: call.id, name: call.name, arguments: call.arguments_json };
    Message {
        role,
        content,
        tool_calls: tool_calls.into_iter().map(call).collect(),
        tool_call_id,
        ..Message::default()
    }
}

fn tool_choice(choice: i32, name: String) -> Result<ToolChoice> {
    use generate_request::ToolChoice as Wire;
    Ok(match (known(choice, "tool_choice")?, name.is_empty()) {
        (Wire::None, false) => {
            return Err(Error::Invalid("`tool_name` requires a call, and `tool_choice` forbids one".into()));
        }
        (_, false) => ToolChoice::Named(name),
        (Wire::Unspecified, _) => ToolChoice::Auto,
        (Wire::Required, _) => ToolChoice::Required,
        (Wire::None, _) => ToolChoice::None,
    })
}

fn citation(Citation { pointer, source, span, sentence, said }: Citation) -> proto::Citation {
    let [start, end, start_utf16, end_utf16] = offsets(&span);
    let [sentence_start, sentence_end, sentence_start_utf16, sentence_end_utf16] = offsets(&sentence);
    proto::Citation {
        pointer,
        source,
        start,
        end,
        doubtful: said.as_ref().is_some_and(|said| said.doubtful),
        time: said.map(|said| proto::transcript::Interval { start_s: said.time_s.start, end_s: said.time_s.end }),
        sentence_start,
        sentence_end,
        start_utf16,
        end_utf16,
        sentence_start_utf16,
        sentence_end_utf16,
    }
}

pub fn response(done: Done<Generated>) -> proto::GenerateResponse {
    let (provenance, timing) = origin(&done);
    let Generated { outcome, prompt_tokens, cached_tokens, .. } = done.value;
    let call = |call: ToolCall| proto::ToolCall { id: call.id, name: call.name, arguments_json: call.arguments };
    let logprob = |TokenLogprob { bytes, logprob }| proto::TokenLogprob {
        token: String::from_utf8_lossy(&bytes).into(),
        utf8: bytes.into(),
        logprob,
    };
    let finish = match outcome.finish {
        Finish::Stop => proto::FinishReason::Stop,
        Finish::Length => proto::FinishReason::Length,
        Finish::ToolCalls => proto::FinishReason::ToolCalls,
    };
    let [prompt_tokens, cached_tokens, completion_tokens] =
        [prompt_tokens, cached_tokens, outcome.tokens].map(|count| count as u32);
    proto::GenerateResponse {
        text: outcome.text,
        reasoning: outcome.reasoning,
        tool_calls: outcome.tool_calls.into_iter().map(call).collect(),
        citations: outcome.citations.into_iter().map(citation).collect(),
        logprobs: outcome.logprobs.into_iter().flatten().map(logprob).collect(),
        finish_reason: finish.into(),
        usage: Some(proto::Usage { prompt_tokens, cached_tokens, completion_tokens }),
        provenance,
        timing,
    }
}

pub fn piece(piece: Piece) -> proto::GenerateStreamResponse {
    let event = match piece {
        Piece::Text(text) => Event::Text(text),
        Piece::Reasoning(text) => Event::Reasoning(text),
    };
    proto::GenerateStreamResponse { event: Some(event) }
}

pub fn done(done: Done<Generated>) -> proto::GenerateStreamResponse {
    proto::GenerateStreamResponse { event: Some(Event::Done(response(done))) }
}
