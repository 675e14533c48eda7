use bytes::Bytes;
use serde_json::Value;
use std::path::{Path, PathBuf};
use vivad_engine::AudioFormat;
use vivad_media::{Mixing, Recording};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// A file of the outside data.
pub fn data(name: &str) -> PathBuf {
    Path::new(&std::env::var("VIVAD_TEST_DATA").unwrap()).join(name)
}

pub fn read(path: PathBuf) -> Bytes {
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())).into()
}

pub fn expected(name: &str) -> Value {
    serde_json::from_slice(&read(fixture(&format!("expected/{name}.json")))).unwrap()
}

pub fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(values: &Value) -> Vec<T> {
    values.as_array().unwrap().iter().map(|value| value.to_string().parse().unwrap()).collect()
}

pub fn samples(path: PathBuf) -> Vec<f32> {
    Recording::open(read(path), AudioFormat::File, Mixing::Mono, 7200).unwrap().read_all().unwrap()
}

pub fn silence(seconds: f32) -> Vec<f32> {
    vec![0.0; (seconds * 16_000.0) as usize]
}

pub fn f32le(samples: &[f32]) -> Bytes {
    samples.iter().flat_map(|sample| sample.to_le_bytes()).collect()
}

pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

/// NaN counts as infinitely far.
pub fn furthest(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && !a.is_empty());
    a.iter().zip(b).map(|(a, b)| (a - b).abs().min(f32::INFINITY)).fold(0.0, f32::max)
}

/// Spacing, case and punctuation aside.
pub fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The text between two code points.
pub fn between(text: &str, start: u32, end: u32) -> String {
    text.chars().take(end as usize).skip(start as usize).collect()
}
