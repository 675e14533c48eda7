//! What a session's responses are written with. `response.create` may change it for one.

use crate::{
    access::Caller,
    http::{
        Result, chat,
        fields::Fields,
        names,
        openai::{thinks, tool_choice},
    },
};
use serde_json::{Map, Value, json};
use std::num::NonZeroUsize;
use vivad_engine::{Engine, GenerateRequest, Message};

/// The fields that the session shows back as they were sent.
const SHOWN: [&str; 5] = ["model", "instructions", "tools", "tool_choice", "max_output_tokens"];

#[derive(Clone)]
pub struct ReplySettings {
    instructions: String,
    /// Without its messages.
    request: GenerateRequest,
    pub shown: Map<String, Value>,
}

impl ReplySettings {
    pub fn new(caller: Caller) -> Self {
        let shown = [
            ("instructions", json!("")),
            ("tools", json!([])),
            ("tool_choice", json!("auto")),
            ("max_output_tokens", json!("inf")),
            ("output_modalities", json!(["text"])),
        ];
        Self {
            instructions: String::new(),
            request: GenerateRequest { cache_owner: caller.0, ..GenerateRequest::default() },
            shown: shown.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        }
    }

    /// Takes its own fields. One that is left out keeps its value.
    pub fn read(&mut self, fields: &mut Fields, engine: &Engine) -> Result<()> {
        let sent = SHOWN.into_iter().filter(|key| !fields.peek(key).is_null());
        self.shown.extend(sent.map(|key| (key.into(), fields.peek(key).clone())));
        if fields.strings("output_modalities")?.iter().any(|modality| modality != "text") {
            return Err(fields.refuse("output_modalities", r#"must be ["text"]; vivad has no audio output"#));
        }
        if let Some(model) = fields.optional::<String>("model")? {
            // Frameworks send one of OpenAI's names unless they are told another.
            let is_openais = model.starts_with("gpt-") && model.contains("realtime");
            self.request.adapter = if is_openais { None } else { names::chat(engine, &model)?.adapter };
        }
        if let Some(instructions) = fields.optional("instructions")? {
            self.instructions = instructions;
        }
        if !fields.peek("tools").is_null() {
            self.request.rules.tools = fields.each("tools", chat::tool)?;
        }
        if !fields.peek("tool_choice").is_null() {
            self.request.rules.tool_choice = tool_choice(fields, |mut choice| choice.required("name"))?;
        }
        if let Some(is_parallel) = fields.optional::<bool>("parallel_tool_calls")? {
            self.request.rules.max_tool_calls = (!is_parallel).then_some(1);
        }
        if fields.peek("max_output_tokens") == "inf" {
            fields.value("max_output_tokens");
            self.request.max_tokens = None;
        } else if let Some(most) = fields.optional::<NonZeroUsize>("max_output_tokens")? {
            self.request.max_tokens = Some(most.get());
        }
        if !fields.peek("reasoning").is_null() {
            let mut reasoning = fields.object("reasoning")?;
            self.request.think = thinks(&mut reasoning, "effort")?;
            reasoning.finish("", &Value::Null)?;
        }
        Ok(())
    }

    pub fn request(&self, conversation: Vec<Message>) -> GenerateRequest {
        let system = (!self.instructions.is_empty()).then(|| chat::plain_message("system", self.instructions.clone()));
        GenerateRequest { messages: system.into_iter().chain(conversation).collect(), ..self.request.clone() }
    }
}
