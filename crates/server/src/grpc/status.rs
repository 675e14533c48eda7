//! The one mapping from errors to gRPC statuses.

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};
use vivad_engine::Error;

pub fn status(error: Error) -> Status {
    let code = match error {
        Error::Invalid(_) | Error::TooLong(_) => Code::InvalidArgument,
        Error::NotFound(_) => Code::NotFound,
        Error::Unconfigured(_) | Error::Precondition(_) => Code::FailedPrecondition,
        Error::TimedOut(_) => Code::DeadlineExceeded,
        Error::Unavailable(_) => Code::Unavailable,
        Error::Internal(_) => Code::Internal,
        Error::Exhausted { message, retry } => {
            let message = format!("{message}; retry in {} s", retry.as_secs());
            let details = ErrorDetails::with_retry_info(Some(retry));
            let mut status = Status::with_error_details(Code::ResourceExhausted, message, details);
            // gRPC's built-in retries read this.
            status.metadata_mut().insert("grpc-retry-pushback-ms", (retry.as_millis() as u64).into());
            return status;
        }
    };
    Status::new(code, error.brief())
}
