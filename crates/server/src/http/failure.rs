//! The one mapping from errors to HTTP statuses, and each API's way to word them.

use axum::{
    Extension,
    http::{StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
};
use serde_json::{Value, json};
use std::time::Duration;
use vivad_engine::Error;

#[derive(Clone)]
pub struct Failure {
    pub status: StatusCode,
    message: String,
    field: Option<String>,
    retry: Option<Duration>,
    /// A machine-readable code, for clients that act on a particular error.
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, retry: None, code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn of_field(field: String, complaint: &str) -> Self {
        let invalid = Self::invalid(format!("`{field}` {complaint}"));
        Self { field: Some(field), ..invalid }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn as_openai(&self) -> Value {
        let (kind, code) = match self.status.as_u16() {
            401 => ("invalid_request_error", Some("invalid_api_key")),
            429 => ("rate_limit_error", Some("rate_limit_exceeded")),
            500.. => ("server_error", None),
            _ => ("invalid_request_error", self.code),
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": code}})
    }

    pub fn as_anthropic(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let mut body = json!({"type": "error", "error": {"type": kind, "message": self.message}});
        if let Some(code) = self.code {
            body["error"]["details"] = json!({"error_code": code});
        }
        body
    }

    pub fn as_ollama(&self) -> Value {
        json!({"error": self.message})
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, retry) = match error {
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, None),
            Error::TooLong(_) => return Self::invalid(error.brief()).with_code("context_length_exceeded"),
            Error::NotFound(_) | Error::Unconfigured(_) => (StatusCode::NOT_FOUND, None),
            // OpenAI's and Anthropic's clients would retry a 409.
            Error::Precondition(_) => (StatusCode::PRECONDITION_FAILED, None),
            Error::TimedOut(_) => (StatusCode::REQUEST_TIMEOUT, None),
            Error::Exhausted { retry, .. } => (StatusCode::TOO_MANY_REQUESTS, Some(retry)),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, Some(Duration::from_secs(2))),
            Error::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { retry, ..Self::new(status, error.brief()) }
    }
}

/// The response has no body yet. The `watch` middleware writes it, because that knows which API was called.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let headers = [
            Some((header::CONTENT_TYPE, "application/json".into())),
            self.retry.map(|retry| (header::RETRY_AFTER, retry.as_secs().to_string())),
            (self.status == StatusCode::UNAUTHORIZED).then(|| (header::WWW_AUTHENTICATE, "Bearer".into())),
        ];
        (self.status, AppendHeaders(headers.into_iter().flatten()), Extension(self)).into_response()
    }
}
