//! The trial passes right kernels, and catches each planted fault.

use super::{Card, faults::*};
use vivad_engine::{Config, ModelSpec, Profile, Role, Shapes, Subject, TrialRequest, Verdict, config::Kernels};
use vivad_ops::KernelPath::{self, Fused, Plain};

/// The parts of the t4 profile's models, with its settings.
fn subjects(shapes: Shapes, roles: &[Role]) -> Vec<Subject> {
    let config = Config { synthetic: Some(shapes), ..Profile::T4.config() };
    let parts = |&role: &Role| ModelSpec::read(role, &config, None).unwrap().parts(Kernels::Auto).unwrap();
    let mut subjects: Vec<_> = roles.iter().flat_map(parts).map(|part| part.subject).collect();
    for subject in &mut subjects {
        // A tiny ViT's tokens would all fit one tile of keys.
        if let Subject::Vision { model, .. } = subject {
            model.image_size = 224;
        }
    }
    subjects
}

fn encoders(shapes: Shapes) -> Vec<Subject> {
    subjects(shapes, &[Role::Speech, Role::Vision, Role::Embedding])
}

fn llm(shapes: Shapes) -> Vec<Subject> {
    subjects(shapes, &[Role::Llm])
}

/// Each path's error on each subject, as a share of its tolerance.
fn errors(card: &Card, subjects: &[Subject], paths: &[KernelPath]) -> Vec<f64> {
    let mut errors = Vec::new();
    for subject in subjects {
        let request = TrialRequest { subject: subject.clone(), paths: paths.into(), is_timed: false };
        let output = card.vivad().arg("trial").arg(serde_json::to_string(&request).unwrap()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        for verdict in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Verdict>() {
            let Verdict { error, tolerance, .. } = verdict.unwrap();
            errors.push(error.unwrap() / tolerance);
        }
    }
    assert_eq!(errors.len(), subjects.len() * paths.len());
    errors
}

/// A wrong result must be well past the tolerance, or another card's last bits could hide it.
fn assert_caught(fault: Fault, card: &Card, subjects: &[Subject], paths: &[KernelPath]) {
    let errors = errors(card, subjects, paths);
    println!("{errors:.1?} times the tolerance: {fault:?}");
    assert!(errors.iter().all(|&error| error > 1.5), "{errors:?} {fault:?}");
}

#[test]
#[ignore = "needs the virtual T4"]
fn every_path_of_right_kernels_passes() {
    let errors = errors(&Card::new(), &[encoders(Shapes::Tiny), llm(Shapes::Tiny)].concat(), &[Fused, Plain]);
    println!("{errors:.2?} times the tolerance");
    assert!(errors.iter().all(|&error| 0.0 < error && error < 1.0), "{errors:?}");
}

#[test]
#[ignore = "needs the virtual T4"]
fn faults_in_attention_are_caught_in_every_model_that_uses_it() {
    for fault in ATTENTION {
        let card = fault.plant();
        assert_caught(fault, &card, &encoders(Shapes::Tiny), &[Fused, Plain]);
        assert_caught(fault, &card, &llm(Shapes::Tiny), &[Plain]);
    }
}

#[test]
#[ignore = "needs the virtual T4"]
fn faults_in_the_plain_step_are_caught() {
    for fault in [PLAIN_LORA, PLAIN_ROPE] {
        assert_caught(fault, &fault.plant(), &llm(Shapes::Tiny), &[Plain]);
    }
}

#[test]
#[ignore = "needs the virtual T4"]
fn faults_in_the_fused_step_are_caught() {
    for fault in FUSED_STEP {
        assert_caught(fault, &fault.plant(), &llm(Shapes::Tiny), &[Fused]);
    }
}

#[test]
#[ignore = "needs the virtual T4"]
fn long_faults_in_attention_are_caught_at_the_encoders_real_widths() {
    for fault in ATTENTION {
        assert_caught(fault, &fault.plant(), &encoders(Shapes::Of(Profile::T4)), &[Fused]);
    }
}
