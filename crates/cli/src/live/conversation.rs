//! The backend's side of the turn scenario: the history that each `reply` sends. Prompts are made of digits, because
//! each digit is one token.

use crate::commands::clients::message;
use vivad_engine::simulation::{
    TURNS,
    turns::{OWN_TOKENS, REPLY_TOKENS, SHARED_TOKENS},
};
use vivad_proto::{ChatMessage, GenerateRequest, stream_interview_request::Reply};

const AFTER: &str = "\nAsk the next interview question.";

#[derive(Default)]
pub struct Conversation {
    messages: Vec<ChatMessage>,
}

impl Conversation {
    /// The reply request for the answer with this index. After the last turn, a new applicant begins.
    pub fn reply(&mut self, answer: usize) -> Reply {
        if answer.is_multiple_of(TURNS) {
            let applicant = format!("{:010}", rand::random::<u32>());
            self.messages = vec![
                message("system", "0123456789".repeat(SHARED_TOKENS / 10)),
                message("user", applicant.repeat(OWN_TOKENS / 10)),
                message("assistant", "Please tell me about yourself.".into()),
            ];
        }
        let messages = self.messages.iter().cloned().chain([message("user", String::new())]).collect();
        let request = GenerateRequest { messages, max_tokens: REPLY_TOKENS as u32, ..Default::default() };
        Reply { request: Some(request), after: AFTER.into(), id: 0 }
    }

    pub fn withdraw_turn(&mut self) {
        self.messages.truncate(self.messages.len().saturating_sub(2));
    }

    pub fn add_turn(&mut self, transcript: &str, reply: String) {
        self.messages.extend([message("user", format!("{transcript}{AFTER}")), message("assistant", reply)]);
    }
}
