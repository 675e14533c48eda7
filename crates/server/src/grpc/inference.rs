//! `vivad.v1.InferenceService`

use super::{
    replies::{Replies, deadline, replies},
    status::status,
    wire::{self, embedding, generation, interview, speech, vision},
};
use crate::{access::Caller, streams::UNREAD};
use futures::{StreamExt, stream};
use std::{sync::Arc, time::Duration};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Request, Response, Status, Streaming};
use vivad_engine::{Embedder, Engine, Error, Generation, Llm, Speech, Vision};
use vivad_proto::{self as proto, inference_service_server::InferenceService};

pub struct Inference(pub Arc<Engine>);

type Reply<T> = Result<Response<T>, Status>;

impl Inference {
    async fn accept(&self, request: Request<proto::GenerateRequest>) -> Result<Generation, Status> {
        let caller = Caller::of(request.extensions());
        self.0
            .front::<Llm>()
            .map_err(status)?
            .generate(generation::request(request.into_inner(), caller).map_err(status)?)
            .await
            .map_err(status)
    }
}

#[tonic::async_trait]
impl InferenceService for Inference {
    type StreamInterviewStream = Replies<proto::StreamInterviewResponse>;
    type GenerateStreamStream = Replies<proto::GenerateStreamResponse>;

    async fn transcribe(&self, request: Request<proto::TranscribeRequest>) -> Reply<proto::TranscribeResponse> {
        let proto::TranscribeRequest { audio, format, options } = request.into_inner();
        let format = speech::format(format).map_err(status)?;
        let options = speech::options(options);
        let upload = self.0.front::<Speech>().map_err(status)?.upload(audio, format, &options).await.map_err(status)?;
        let done = upload.run(None).await.map_err(status)?;
        let (provenance, timing) = wire::origin(&done);
        Ok(Response::new(proto::TranscribeResponse {
            transcript: Some(speech::transcript(done.value)),
            provenance,
            timing,
        }))
    }

    async fn stream_interview(
        &self,
        request: Request<Streaming<proto::StreamInterviewRequest>>,
    ) -> Reply<Self::StreamInterviewStream> {
        let engine = self.0.clone();
        let deadline = deadline(request.metadata().as_ref());
        let caller = Caller::of(request.extensions());
        let mut requests = request.into_inner();
        let (sender, events) = mpsc::channel(UNREAD);
        let (started, start) = tokio::sync::oneshot::channel();
        // Some clients send nothing until the reply has begun, so even `start` is read inside it.
        let work = async move {
            let patience = Duration::from_secs(engine.config.limits.idle_seconds);
            let first = engine.stopping.run_until_cancelled(timeout(patience, requests.message())).await;
            let first = first.ok_or_else(|| Status::unavailable("the server is stopping"))?;
            let first =
                first.map_err(|_| Status::deadline_exceeded("no `start` came within `limits.idle_seconds`"))??;
            let interview = interview::start(first).and_then(|options| engine.interview(options)).map_err(status)?;
            started.send(interview::started(&interview)).ok();
            let mut broken = None;
            let inputs = requests.map(|request| {
                interview::input(
                    request.map_err(|transport| Error::Invalid(broken.insert(transport).message().into()))?,
                    caller,
                )
            });
            let ended = interview.run(inputs, sender).await;
            ended.map(|()| None).map_err(|error| broken.unwrap_or_else(|| status(error)))
        };
        let first = stream::once(start).filter_map(async |started| started.ok().map(Ok));
        Ok(Response::new(first.chain(replies(events, interview::event, deadline, work)).boxed()))
    }

    async fn extract_features(
        &self,
        request: Request<proto::ExtractFeaturesRequest>,
    ) -> Reply<proto::ExtractFeaturesResponse> {
        let front = self.0.front::<Vision>().map_err(status)?;
        let crops = request.into_inner().crops.into_iter().map(vision::crop).collect();
        let done = front.extract(crops).await.map_err(status)?;
        let faces = front.faces_provenance().map(wire::provenance);
        let (provenance, timing) = wire::origin(&done);
        let summary = Some(vision::summary(&done.value.summary));
        let features = done.value.crops.into_iter().map(vision::features).collect();
        Ok(Response::new(proto::ExtractFeaturesResponse { features, summary, provenance, timing, faces }))
    }

    async fn embed(&self, request: Request<proto::EmbedRequest>) -> Reply<proto::EmbedResponse> {
        let proto::EmbedRequest { texts, normalize, overflow, priority } = request.into_inner();
        let overflow = embedding::overflow(overflow).map_err(status)?;
        let priority = wire::priority(priority).map_err(status)?;
        let done = self
            .0
            .front::<Embedder>()
            .map_err(status)?
            .embed(texts, normalize.unwrap_or(true), overflow, priority)
            .await
            .map_err(status)?;
        let (provenance, timing) = wire::origin(&done);
        Ok(Response::new(proto::EmbedResponse {
            embeddings: done.value.into_iter().map(embedding::embedding).collect(),
            provenance,
            timing,
        }))
    }

    async fn rank(&self, request: Request<proto::RankRequest>) -> Reply<proto::RankResponse> {
        let caller = Caller::of(request.extensions());
        let request = embedding::rank_request(request.into_inner(), caller).map_err(status)?;
        let done = self.0.front::<Embedder>().map_err(status)?.rank(request).await.map_err(status)?;
        let (provenance, timing) = wire::origin(&done);
        let results = done.value.results.into_iter().map(embedding::ranked).collect();
        Ok(Response::new(proto::RankResponse { results, provenance, timing }))
    }

    async fn generate(&self, request: Request<proto::GenerateRequest>) -> Reply<proto::GenerateResponse> {
        let accepted = self.accept(request).await?;
        Ok(Response::new(generation::response(accepted.run(None).await.map_err(status)?)))
    }

    async fn generate_stream(&self, request: Request<proto::GenerateRequest>) -> Reply<Self::GenerateStreamStream> {
        let deadline = deadline(request.metadata().as_ref());
        let (sender, pieces) = mpsc::channel(UNREAD);
        let accepted = self.accept(request).await?;
        let work = async { accepted.run(Some(sender)).await.map(|done| Some(generation::done(done))).map_err(status) };
        Ok(Response::new(replies(pieces, |piece| Some(generation::piece(piece)), deadline, work).boxed()))
    }
}
