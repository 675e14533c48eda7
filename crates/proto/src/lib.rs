//! The code generated from `proto/vivad/v1/vivad.proto`. It depends on no other vivad crate.
//!
//! The commands' `--json` output is these messages, serialised.

#![allow(clippy::large_enum_variant)]

use admin_service_client::AdminServiceClient;
use inference_service_client::InferenceServiceClient;
use serde::Serializer;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

tonic::include_proto!("vivad.v1");

/// For reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub type Inference = InferenceServiceClient<InterceptedService<Channel, Bearer>>;
pub type Admin = AdminServiceClient<InterceptedService<Channel, Bearer>>;

/// The `authorization` header of each call.
#[derive(Clone, Default)]
pub struct Bearer(pub Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = self.0.clone() {
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

/// Clients without gRPC's default limit of 4 MiB on replies.
pub fn clients(channel: Channel, bearer: Bearer) -> (Inference, Admin) {
    let service = InterceptedService::new(channel, bearer);
    (Inference::new(service.clone()).max_decoding_message_size(usize::MAX), Admin::new(service))
}

fn finish_reason<S: Serializer>(value: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(FinishReason::try_from(*value).unwrap_or_default().as_str_name())
}

fn end_reason<S: Serializer>(value: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    let reason = stream_interview_response::answer::EndReason::try_from(*value);
    serializer.serialize_str(reason.unwrap_or_default().as_str_name())
}
