//! Config values, read as people type them.

use bytesize::ByteSize;
use serde::Deserialize;
use std::{
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
};

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(text.trim())).map(|choice| choice.1);
    found.ok_or_else(|| {
        format!("`{text}` is not one of {:?}", choices.iter().map(|choice| choice.0).collect::<Vec<_>>())
    })
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum DeviceKind {
    #[default]
    Auto,
    Cpu,
    Cuda,
}

impl TryFrom<String> for DeviceKind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("auto", Self::Auto), ("cpu", Self::Cpu), ("cuda", Self::Cuda)])
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Window {
    #[default]
    Full,
    Reduced,
    Fitted,
}

impl Window {
    /// The shortest window that a segment may get, in seconds.
    pub fn shortest_s(self) -> usize {
        match self {
            Self::Full => 30,
            Self::Reduced => 20,
            Self::Fitted => 10,
        }
    }
}

impl TryFrom<String> for Window {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("full", Self::Full), ("reduced", Self::Reduced), ("fitted", Self::Fitted)])
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Precision {
    #[default]
    Auto,
    F32,
    /// Each device's own 8-bit arithmetic. On a GPU that is W8A8.
    Int8,
    /// W8A8 on any device. A CPU is slow at it, and shows what a GPU would give.
    W8a8,
}

impl Precision {
    pub fn is_eight_bit(self) -> bool {
        matches!(self, Self::Int8 | Self::W8a8)
    }
}

impl TryFrom<String> for Precision {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("auto", Self::Auto), ("f32", Self::F32), ("int8", Self::Int8), ("w8a8", Self::W8a8)])
    }
}

/// The key that configs of 0.1.0 have for `precision = "w8a8"`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Quantization {
    #[default]
    None,
    W8a8,
}

impl TryFrom<String> for Quantization {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("none", Self::None), ("w8a8", Self::W8a8)])
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum KvCache {
    #[default]
    Auto,
    Int8,
}

impl TryFrom<String> for KvCache {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("auto", Self::Auto), ("int8", Self::Int8)])
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum Kernels {
    #[default]
    Auto,
    Fused,
    Plain,
}

impl TryFrom<String> for Kernels {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        one_of(&text, &[("auto", Self::Auto), ("fused", Self::Fused), ("plain", Self::Plain)])
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub enum ModelEngine {
    #[default]
    Candle,
    WhisperCpp,
    Onnx,
}

impl ModelEngine {
    /// The engine's name in the config, which is also the name of its cargo feature.
    pub fn name(self) -> &'static str {
        ["candle", "whisper-cpp", "onnx"][self as usize]
    }
}

impl TryFrom<String> for ModelEngine {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.replace(['.', '_'], "-");
        one_of(&text, &[Self::Candle, Self::WhisperCpp, Self::Onnx].map(|engine| (engine.name(), engine)))
    }
}

/// Bytes, written with a unit.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str().map(str::trim).filter(|text| text.ends_with(char::is_alphabetic));
        let size = text.and_then(|text| ByteSize::from_str(text).ok());
        size.map(|size| Self(size.0))
            .ok_or_else(|| "expected a size with its unit, in quotes, such as \"14GiB\"".into())
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.trim().to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        found.map(Self).ok_or_else(|| format!("`{text}` is not a host and port, such as 127.0.0.1:50051"))
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
