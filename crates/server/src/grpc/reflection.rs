//! Reflection. Tools such as grpcurl leave its stream open, which would hold a stopping server up.

use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use tokio_util::sync::CancellationToken;
use tonic::{
    body::Body,
    codegen::{Context, Poll, Service, http::Request},
    server::NamedService,
};
use tonic_reflection::server::Builder;

pub fn builder() -> Builder<'static> {
    Builder::configure()
        .register_encoded_file_descriptor_set(vivad_proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}

/// A service whose request streams end when the token is cancelled.
#[derive(Clone)]
pub struct Until<S>(pub S, pub CancellationToken);

impl<S: NamedService> NamedService for Until<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: Service<Request<Body>>> Service<Request<Body>> for Until<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> S::Future {
        let end = self.1.clone().cancelled_owned();
        self.0.call(request.map(|body| Body::new(StreamBody::new(BodyStream::new(body).take_until(end)))))
    }
}
