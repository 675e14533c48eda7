//! Runs a batch of texts through the embedder, on either engine.

use anyhow::Result;
use vivad_models::engines::TextEncoder;
use vivad_runtime::{Calibration, Call, Job, Runner, ensure_finite, is_finite, tasks};
use vivad_scheduler::{JobId, MAX_TEXT_TOKENS, Scheduler, Step, Work};

/// From a window's tokens to its vector.
pub type TextCall = Call<Vec<u32>, Vec<f32>>;

pub struct EmbeddingRunner(pub Box<dyn TextEncoder>);

impl Runner for EmbeddingRunner {
    fn warm_up(&mut self) -> Result<()> {
        self.0.encode(&[&[0; 16][..]; MAX_TEXT_TOKENS / 16]).map(drop)
    }

    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()> {
        let sizes = calibration.sizes([16, 128], [64, 2048]);
        scheduler.costs.texts = calibration.line(sizes, |tokens| self.0.encode(&vec![&[0; 16][..]; tokens / 16]))?;
        Ok(())
    }

    fn check(&mut self, _: &mut Scheduler) -> Result<()> {
        ensure_finite(self.0.encode(&[&[0; 4]])?.iter().all(|vector| is_finite(vector)))
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        let tokens = job.task::<TextCall>().input.len();
        scheduler.add_item(id, job.priority, Work::Texts, tokens);
    }

    fn step(&mut self, _: &mut Step, jobs: &mut [Job], _: &Scheduler) -> Result<()> {
        let calls = tasks::<TextCall>(jobs);
        let vectors = self.0.encode(&calls.iter().map(|call| &call.input[..]).collect::<Vec<_>>())?;
        for (call, vector) in calls.into_iter().zip(vectors) {
            call.answer(is_finite(&vector), vector);
        }
        Ok(())
    }
}
