//! Why a call failed. No message holds audio, an image, a prompt or an output.

use std::time::Duration;
use vivad_media::AudioError;
use vivad_text::TextError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    /// The prompt does not fit the context.
    #[error("{0}")]
    TooLong(String),
    #[error("{0}")]
    NotFound(String),
    /// The config lacks the model that the call needs.
    #[error("{0}")]
    Unconfigured(String),
    #[error("{0}")]
    Precondition(String),
    #[error("{message}")]
    Exhausted { message: String, retry: Duration },
    #[error("{0}")]
    TimedOut(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// The message, cut to 2000 bytes. A schema's keys can make it long, and gRPC clients drop a status whose header
    /// passes 8 KiB.
    pub fn brief(&self) -> String {
        let message = self.to_string();
        message[..message.floor_char_boundary(2000)].into()
    }

    pub fn over_limit(what: &str, got: usize, key: &str, limit: usize) -> Self {
        Self::Invalid(format!("the request has {got} {what}, and `limits.{key}` is {limit}"))
    }

    pub fn not_finite() -> Self {
        Self::Internal("the model produced NaN or infinite values".into())
    }

    /// The error for a panic. It leaves out the panic's own message, which could quote the request.
    pub fn panicked() -> Self {
        Self::Internal("the request could not be processed".into())
    }

    pub fn step_failed() -> Self {
        Self::Internal("the device failed while it ran this request; the server's log says why".into())
    }

    pub fn stopping() -> Self {
        Self::Unavailable("the server is stopping".into())
    }
}

impl From<TextError> for Error {
    fn from(error: TextError) -> Self {
        match error {
            TextError::Invalid(message) => Self::Invalid(message),
            TextError::TooLong(_) => Self::TooLong(error.to_string()),
            TextError::Model(message) => Self::Internal(message),
        }
    }
}

impl From<AudioError> for Error {
    fn from(error: AudioError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::panicked()
    }
}
