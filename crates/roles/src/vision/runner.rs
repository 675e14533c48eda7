//! Runs a batch of crops through the ViT, on either engine.

use anyhow::Result;
use vivad_models::{engines::ImageEncoder, vit::Features};
use vivad_runtime::{Calibration, Call, Job, Runner, ensure_finite, is_finite, tasks};
use vivad_scheduler::{JobId, MAX_CROPS, Scheduler, Step, Work};

/// From a crop's pixels to its features.
pub type CropCall = Call<Vec<f32>, Features>;

pub struct VisionRunner(pub Box<dyn ImageEncoder>);

impl VisionRunner {
    fn encode_grey(&mut self, count: usize) -> Result<Vec<Features>> {
        let image = vec![0.5; 3 * self.0.config().image_size.pow(2)];
        self.0.encode(&vec![&image[..]; count])
    }
}

fn are_finite(features: &Features) -> bool {
    is_finite(&features.embedding) && is_finite(&features.probabilities)
}

impl Runner for VisionRunner {
    fn warm_up(&mut self) -> Result<()> {
        self.encode_grey(MAX_CROPS).map(drop)
    }

    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()> {
        scheduler.costs.crops =
            calibration.line(calibration.sizes([1, 2], [1, 16]), |count| self.encode_grey(count))?;
        Ok(())
    }

    fn check(&mut self, _: &mut Scheduler) -> Result<()> {
        ensure_finite(self.encode_grey(1)?.iter().all(are_finite))
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        scheduler.add_item(id, job.priority, Work::Crops, 1);
    }

    fn step(&mut self, _: &mut Step, jobs: &mut [Job], _: &Scheduler) -> Result<()> {
        let calls = tasks::<CropCall>(jobs);
        let all = self.0.encode(&calls.iter().map(|call| &call.input[..]).collect::<Vec<_>>())?;
        for (call, features) in calls.into_iter().zip(all) {
            call.answer(are_finite(&features), features);
        }
        Ok(())
    }
}
