//! The frames of one answer. Unlike audio, they are dropped when they cannot be served in time, and counted.

use crate::{Event, FrameTime, outbox::Outbox};
use std::{sync::Arc, time::Duration};
use tokio::{task::JoinSet, time::timeout};
use vivad_roles::{Crop, Vision};
use vivad_runtime::{MemoryBudget, Urgency};
use vivad_scheduler::{Cost, policy::STALE_FRAME_MS};

const IN_FLIGHT: usize = 8;

#[derive(Clone)]
pub struct FrameContext {
    pub vision: Option<Arc<Vision>>,
    pub outbox: Outbox,
    pub host_memory: MemoryBudget,
    pub with_embeddings: bool,
    pub find_face: bool,
    /// The cost of a step of the ViT.
    pub cost: Cost,
}

pub struct Frames {
    context: FrameContext,
    /// The answer that new frames belong to.
    pub answer: u32,
    running: JoinSet<()>,
}

fn count_as_dropped(outbox: &Outbox, request: u64, answer: u32) {
    let mut ledger = outbox.ledger.lock();
    let (_, dropped) = ledger.end_frame(request, answer);
    *dropped = dropped.saturating_add(1);
}

impl Frames {
    pub fn new(context: FrameContext, answer: u32) -> Self {
        Self { context, answer, running: JoinSet::new() }
    }

    pub fn add(&mut self, request: u64, crop: Crop, time: FrameTime, urgency: Urgency) {
        while self.running.try_join_next().is_some() {}
        let FrameContext { vision, outbox, host_memory, with_embeddings, find_face, cost } = self.context.clone();
        let crop = Crop { find_face: find_face || crop.find_face, ..crop };
        let answer = self.answer;
        let reservation = host_memory.reserve(crop.image.len());
        if self.running.len() >= IN_FLIGHT || reservation.is_err() {
            return count_as_dropped(&outbox, request, answer);
        }
        // The time of a frame's own step is not waiting. It counts twice, since a slow device's steps vary.
        let patience = Duration::from_millis((STALE_FRAME_MS + 2.0 * (cost.fixed_ms + cost.unit_ms)) as u64);
        self.running.spawn(async move {
            let _reservation = reservation;
            let mut features = match vision {
                None => Err("this server has no vision model".to_owned()),
                Some(vision) => match timeout(patience, vision.infer(vec![crop], &urgency)).await {
                    Ok(Ok(mut read)) => read.remove(0).0,
                    Ok(Err(error)) => Err(error.to_string()),
                    Err(_) => return count_as_dropped(&outbox, request, answer),
                },
            };
            let Ok(room) = outbox.sender.try_reserve() else { return count_as_dropped(&outbox, request, answer) };
            outbox.send_into(room, answer, |ledger| {
                let (summary, _) = ledger.end_frame(request, answer);
                if let Ok(read) = &mut features {
                    summary.add(read);
                    if !with_embeddings {
                        read.features.embedding.clear();
                    }
                }
                Some(Event::Frame { time, features })
            });
        });
    }

    /// Waits for the frames in flight.
    pub async fn finish(mut self) {
        while self.running.join_next().await.is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Answer, testing};

    #[tokio::test]
    async fn on_a_busy_device_the_ninth_frame_is_dropped_at_once_and_the_others_when_they_go_stale() {
        let (outbox, received) = testing::outbox(100);
        let context = FrameContext {
            vision: Some(testing::stalled_front()),
            outbox: outbox.clone(),
            host_memory: MemoryBudget::default(),
            with_embeddings: false,
            find_face: false,
            cost: Cost::default(),
        };
        let counts = || {
            let mut answer = Answer::default();
            outbox.ledger.lock().add_frames(0, &mut answer);
            (answer.features.count, answer.frames_dropped as usize)
        };
        let mut frames = Frames::new(context, 0);
        for request in 0..IN_FLIGHT as u64 + 3 {
            let crop = Crop { image: include_bytes!("../../cli/samples/face.jpg")[..].into(), ..Crop::default() };
            frames.add(request, crop, FrameTime { time_s: 0.0, timestamp_s: 0.0 }, Urgency::default());
        }
        assert_eq!(counts(), (0, 3));
        frames.finish().await;
        assert_eq!((counts(), received.len()), ((0, IN_FLIGHT + 3), 0));
    }
}
