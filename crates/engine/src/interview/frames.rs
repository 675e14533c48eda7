//! The frames of one answer. Unlike audio, they are dropped when they cannot be served in time, and counted.

use super::{Event, Events, FrameTime};
use crate::{Crop, CropFeatures, Features, MemoryBudget, Summary, simulation::STALE_FRAME_MS, vision::Vision};
use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};
use tokio::{task::JoinSet, time::timeout};
use vivad_scheduler::Cost;

const IN_FLIGHT: usize = 8;

#[derive(Clone)]
pub struct FrameContext {
    pub vision: Option<Arc<Vision>>,
    pub events: Events,
    pub host_memory: MemoryBudget,
    pub with_embeddings: bool,
    /// The cost of a step of the ViT.
    pub cost: Cost,
}

enum Outcome {
    Read(CropFeatures),
    Unreadable,
    Dropped,
}

pub struct Frames {
    context: FrameContext,
    answer: u32,
    running: JoinSet<Outcome>,
    summary: Summary,
    dropped: u32,
}

impl Frames {
    pub fn new(context: FrameContext, answer: u32) -> Self {
        let summary = context.vision.as_ref().map(|vision| vision.empty_summary()).unwrap_or_default();
        Self { context, answer, running: JoinSet::new(), summary, dropped: 0 }
    }

    pub fn add(&mut self, crop: Crop, time: FrameTime, awaited: Arc<AtomicBool>) {
        while let Some(outcome) = self.running.try_join_next() {
            self.count(outcome.ok());
        }
        let reservation = self.context.host_memory.reserve(crop.image.len());
        if self.running.len() >= IN_FLIGHT || reservation.is_err() {
            return self.count(None);
        }
        let FrameContext { vision, events, with_embeddings, .. } = self.context.clone();
        let answer = self.answer;
        // The time of a frame's own step is not waiting. It counts twice, since a slow device's steps vary.
        let Cost { fixed_ms, unit_ms, .. } = self.context.cost;
        let patience = Duration::from_millis((STALE_FRAME_MS + 2.0 * (fixed_ms + unit_ms)) as u64);
        self.running.spawn(async move {
            let _reservation = reservation;
            let mut features = match vision {
                None => Err("this server has no vision model".to_owned()),
                Some(vision) => match timeout(patience, vision.infer(vec![crop], Some(awaited))).await {
                    Ok(Ok(mut read)) => read.remove(0).0,
                    Ok(Err(error)) => Err(error.to_string()),
                    Err(_) => return Outcome::Dropped,
                },
            };
            let outcome = features.as_mut().map_or(Outcome::Unreadable, |CropFeatures { features, is_blank }| {
                features.embedding.truncate(if with_embeddings { usize::MAX } else { 0 });
                let features = Features { embedding: Vec::new(), probabilities: features.probabilities.clone() };
                Outcome::Read(CropFeatures { features, is_blank: *is_blank })
            });
            if events.try_send((answer, Event::Frame { time, features })).is_ok() { outcome } else { Outcome::Dropped }
        });
    }

    fn count(&mut self, outcome: Option<Outcome>) {
        match outcome {
            Some(Outcome::Read(seen)) => self.summary.add(&seen),
            Some(Outcome::Unreadable) => {}
            Some(Outcome::Dropped) | None => self.dropped = self.dropped.saturating_add(1),
        }
    }

    /// Waits for the frames in flight. Returns their summary, and the number of dropped frames.
    pub async fn finish(mut self) -> (Summary, u32) {
        while let Some(outcome) = self.running.join_next().await {
            self.count(outcome.ok());
        }
        (self.summary, self.dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Architecture, Config, ModelSpec, Provenance, Role, Shapes, device::Inbox};

    #[tokio::test]
    async fn on_a_busy_device_the_ninth_frame_is_dropped_at_once_and_the_others_when_they_go_stale() {
        let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
        let spec = ModelSpec::read(Role::Vision, &config, None).unwrap();
        let Architecture::Vision(model) = &spec.architecture else { unreachable!() };
        let (inbox, _jobs) = Inbox::stalled();
        let vision = Vision::new(&spec.files, model, &config, Provenance::default(), inbox).unwrap();
        let (events, received) = tokio::sync::mpsc::channel(100);
        let context = FrameContext {
            vision: Some(vision.into()),
            events,
            host_memory: MemoryBudget::default(),
            with_embeddings: false,
            cost: Cost::default(),
        };
        let mut frames = Frames::new(context, 0);
        for _ in 0..IN_FLIGHT + 3 {
            let crop = Crop { image: include_bytes!("../../../cli/samples/face.jpg")[..].into(), region: None };
            frames.add(crop, FrameTime { time_s: 0.0, timestamp_s: 0.0 }, Arc::default());
        }
        assert_eq!(frames.dropped, 3);
        let (summary, dropped) = frames.finish().await;
        assert_eq!((summary.count, dropped as usize, received.len()), (0, IN_FLIGHT + 3, 0));
    }
}
