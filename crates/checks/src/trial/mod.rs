//! Holds each of a GPU's kernel paths to the CPU, at a model's real widths with seeded weights, and times it.

mod encoders;
mod llm;
mod speech;

use crate::doctor::distance;
use anyhow::Result;
use std::time::Instant;
use vivad_engine::{Subject, TrialRequest, Verdict};
use vivad_models::Checkpoint;
use vivad_ops::{Arithmetic, Device, KernelPath, WeightType};

/// The layers of a trial model. Two layers' weights are far larger than any card's L2 cache. An LLM's first layer is
/// all Q4_K, and its second has Q6_K too.
const LAYERS: usize = 2;

/// What a model gave on one path.
struct Run<'a> {
    rows: Vec<Vec<f32>>,
    /// Whether the device sampled other tokens than the host does from the same logits.
    has_wrong_samples: bool,
    /// Times the model on each of its workloads.
    time: Box<dyn FnOnce() -> Result<Vec<f64>> + 'a>,
}

trait Model {
    /// The arithmetic of the matmuls on this path, which the CPU's reference takes too.
    fn arithmetic(&self, path: KernelPath) -> Arithmetic;

    fn tolerance(&self, path: KernelPath) -> f64;

    /// Runs the model at serving sizes, which use other kernels than small ones.
    fn run(&self, path: KernelPath, arithmetic: Arithmetic, device: &Device) -> Result<Run<'_>>;
}

/// Each verdict is reported at once, so that a crash in the next does not lose it.
pub fn run(request: &TrialRequest, device: &Device, mut report: impl FnMut(Verdict) -> Result<()>) -> Result<()> {
    let model = model(&request.subject)?;
    let mut reference = None;
    for &path in &request.paths {
        let arithmetic = model.arithmetic(path);
        reference.take_if(|(own, _)| *own != arithmetic);
        let (_, expected) = match &mut reference {
            Some(reference) => reference,
            None => reference.insert((arithmetic, model.run(KernelPath::Plain, arithmetic, &Device::cpu())?.rows)),
        };
        let tolerance = model.tolerance(path);
        let mut seconds = Vec::new();
        let error = model.run(path, arithmetic, device).and_then(|run| {
            let error = if run.has_wrong_samples { 1.0 } else { largest_error(&run.rows, expected)? };
            if request.is_timed && error <= tolerance {
                seconds = (run.time)()?;
            }
            Ok(error)
        });
        report(Verdict { path, error: error.map_err(|error| format!("{error:#}")), tolerance, seconds })?;
    }
    Ok(())
}

fn model(subject: &Subject) -> Result<Box<dyn Model + '_>> {
    use encoders::Encoder;
    Ok(match subject {
        Subject::SpeechEncoder { model, is_w8a8 } => Box::new(Encoder::new(speech::Encoder(model), *is_w8a8)),
        Subject::SpeechDecoder { model, is_w8a8 } => Box::new(Encoder::new(speech::Decoder(model), *is_w8a8)),
        Subject::Vision { model, is_w8a8 } => Box::new(Encoder::new(model, *is_w8a8)),
        Subject::Embedding { model, is_w8a8 } => Box::new(Encoder::new(model, *is_w8a8)),
        Subject::Llm { model, int8_kv, types } => Box::new(llm::LlmTrial::new(model, *int8_kv, types)?),
    })
}

/// Seeded weights under which a fault in attention shows. With ordinary ones every key gets nearly the same weight, so
/// a kernel could ignore the scores, or drop a tile of keys, and hardly change the result. Here a row's scores have a
/// deviation of `score_deviation`, or of 1 in a model that takes a norm of its queries and keys.
fn revealing_weights(matrices: WeightType, score_deviation: f32) -> Checkpoint {
    // An ordinary seeded matrix gives outputs with a variance of a third.
    let gain = (3.0 * score_deviation).sqrt();
    let queries_and_keys = ["q_proj.weight", "k_proj.weight", "query.weight", "key.weight"].map(|name| (name, gain));
    Checkpoint::seeded(matrices, LAYERS)
        .with_gains(&queries_and_keys)
        .with_gains(&[("v_proj.weight", 2.0), ("value.weight", 2.0)])
}

/// The largest relative error of any row. Rows may differ in length.
fn largest_error(got: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<f64> {
    anyhow::ensure!(got.len() == expected.len(), "it gave {} rows for {}", got.len(), expected.len());
    let mut largest = 0f64;
    for (got, expected) in got.iter().zip(expected) {
        largest = largest.max(distance(got, expected, expected.len())?);
    }
    Ok(largest)
}

fn fastest_s<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    /// A slow device is timed fewer times.
    const ENOUGH_S: f64 = 1.0;
    let begun = Instant::now();
    let mut best = f64::INFINITY;
    for _ in 0..20 {
        let start = Instant::now();
        work()?;
        best = best.min(start.elapsed().as_secs_f64());
        if begun.elapsed().as_secs_f64() > ENOUGH_S {
            break;
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;
    use vivad_engine::{Config, ModelSpec, Role, Shapes, config::Kernels};

    #[test]
    fn every_part_can_be_checked_and_timed() {
        let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
        let mut names = Vec::new();
        for &role in Role::ALL {
            for part in ModelSpec::read(role, &config, None).unwrap().parts(Kernels::Plain).unwrap() {
                let request = TrialRequest { subject: part.subject, paths: part.paths, is_timed: true };
                let check = |verdict: Verdict| {
                    assert!(verdict.is_right() && !verdict.seconds.is_empty(), "{}: {verdict:?}", part.name);
                    assert!(verdict.seconds.iter().all(|&time| time > 0.0));
                    names.push(part.name);
                    Ok(())
                };
                run(&request, &Device::cpu(), check).unwrap();
            }
        }
        assert_eq!(names, ["encoder", "decoder", "ViT", "embedder", "LLM"]);
    }
}
