//! Config values, read as people type them.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error};
use std::{
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
};
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

/// Reads one of an enum's names, in any case.
pub fn choice<T: FromStr + VariantNames>(text: &str) -> Result<T, String> {
    let name = text.trim().to_ascii_lowercase().replace(['.', '_'], "-");
    name.parse().map_err(|_| format!("`{text}` is not one of {:?}", T::VARIANTS))
}

pub fn one_of<'a, T: FromStr + VariantNames, D: Deserializer<'a>>(deserializer: D) -> Result<T, D::Error> {
    choice(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum DeviceKind {
    #[default]
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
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

#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Precision {
    #[default]
    Auto,
    F32,
    /// Each device's own 8-bit arithmetic. On a GPU that is W8A8.
    Int8,
    /// W8A8 on any device. A CPU is slow at it, and shows what a GPU would give.
    #[strum(serialize = "w8a8")]
    W8a8,
}

impl Precision {
    pub fn is_eight_bit(self) -> bool {
        matches!(self, Self::Int8 | Self::W8a8)
    }
}

/// The key that configs of 0.1.0 have for `precision = "w8a8"`.
#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Quantization {
    #[default]
    None,
    #[strum(serialize = "w8a8")]
    W8a8,
}

#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum KvCache {
    #[default]
    Auto,
    Int8,
}

#[derive(Clone, Copy, Debug, Default, EnumString, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Kernels {
    #[default]
    Auto,
    Fused,
    Plain,
}

/// An engine's name in the config is also that of its cargo feature.
#[derive(Clone, Copy, Debug, Default, Display, EnumString, IntoStaticStr, PartialEq, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum ModelEngine {
    #[default]
    Candle,
    WhisperCpp,
    Onnx,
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
