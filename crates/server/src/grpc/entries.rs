//! Counts the entries of a message's repeated fields while its bytes come in.
//!
//! An empty entry has two bytes on the wire and a hundred once it is decoded, so the count cannot wait for prost.

use crate::MAX_ENTRIES;
use prost::Message as _;
use prost_types::{DescriptorProto, FileDescriptorSet, field_descriptor_proto::Label};
use std::{collections::HashMap, sync::LazyLock};
use vivad_engine::{Error, Result, config::Limits};

/// About what a decoded entry takes beside its text, in a list that grows by doubling.
const ENTRY_BYTES: u64 = 200;

static DESCRIPTORS: LazyLock<FileDescriptorSet> =
    LazyLock::new(|| FileDescriptorSet::decode(vivad_proto::DESCRIPTORS).expect("the build wrote them"));

/// Finds a message's descriptor by its full name, such as `.vivad.v1.Crop.Box`.
fn message_type(name: &str) -> Option<&'static DescriptorProto> {
    let mut path = name.strip_prefix(".vivad.v1.")?.split('.');
    let outer = path.next()?;
    let outer = DESCRIPTORS.file.iter().flat_map(|file| &file.message_type).find(|one| one.name() == outer)?;
    path.try_fold(outer, |parent, name| parent.nested_type.iter().find(|one| one.name() == name))
}

pub fn request_type(path: &str) -> Option<&'static DescriptorProto> {
    let name = path.rsplit('/').next()?;
    let mut methods = DESCRIPTORS.file.iter().flat_map(|file| &file.service).flat_map(|service| &service.method);
    message_type(methods.find(|method| method.name() == name)?.input_type())
}

/// What the varint that is being read stands for.
#[derive(Clone, Copy)]
enum Expected {
    Tag,
    Value,
    Length { field: u64 },
}

pub struct Entries {
    /// The messages that are open, outermost first, each with the position at which it ends.
    open: Vec<(&'static DescriptorProto, u64)>,
    position: u64,
    skip: u64,
    expected: Expected,
    varint: u64,
    varint_bits: u32,
    counts: HashMap<&'static str, usize>,
    limits: Limits,
}

impl Entries {
    pub fn new(message: &'static DescriptorProto, limits: Limits) -> Self {
        Self {
            open: vec![(message, u64::MAX)],
            position: 0,
            skip: 0,
            expected: Expected::Tag,
            varint: 0,
            varint_bits: 0,
            counts: HashMap::new(),
            limits,
        }
    }

    /// The memory that the entries so far will take once decoded, not counting their text.
    pub fn bytes(&self) -> u64 {
        ENTRY_BYTES * self.counts.values().sum::<usize>() as u64
    }

    pub fn read(&mut self, mut bytes: &[u8]) -> Result<()> {
        while let Some(&byte) = bytes.first() {
            let taken = self.skip.clamp(1, bytes.len() as u64);
            bytes = &bytes[taken as usize..];
            self.position += taken;
            if self.skip > 0 {
                self.skip -= taken;
                continue;
            }
            self.varint |= u64::from(byte & 0x7f).checked_shl(self.varint_bits).ok_or_else(malformed)?;
            self.varint_bits += 7;
            if byte < 0x80 {
                self.varint_bits = 0;
                let value = std::mem::take(&mut self.varint);
                self.take_varint(value)?;
            }
        }
        Ok(())
    }

    fn take_varint(&mut self, value: u64) -> Result<()> {
        match std::mem::replace(&mut self.expected, Expected::Tag) {
            Expected::Tag => {
                while self.open.pop_if(|(_, end)| *end < self.position).is_some() {}
                match value & 7 {
                    0 => self.expected = Expected::Value,
                    1 => self.skip = 8,
                    2 => self.expected = Expected::Length { field: value >> 3 },
                    5 => self.skip = 4,
                    _ => return Err(malformed()),
                }
            }
            Expected::Value => {}
            Expected::Length { field } => {
                let &(parent, _) = self.open.last().ok_or_else(malformed)?;
                let field = parent.field.iter().find(|one| one.number() as u64 == field);
                if let Some(field) = field.filter(|field| field.label() == Label::Repeated) {
                    self.count(field.name())?;
                }
                match field.and_then(|field| message_type(field.type_name())) {
                    Some(message) => self.open.push((message, self.position.saturating_add(value))),
                    None => self.skip = value,
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, field: &'static str) -> Result<()> {
        let configured = match field {
            "texts" | "documents" => Some(("texts", self.limits.texts)),
            "crops" => Some(("crops", self.limits.crops)),
            _ => None,
        };
        let count = self.counts.entry(field).or_default();
        *count += 1;
        if *count <= MAX_ENTRIES.max(configured.map_or(0, |(_, limit)| limit)) {
            return Ok(());
        }
        Err(Error::Invalid(match configured {
            Some((key, limit)) => format!("the request has {count} {field} or more, and `limits.{key}` is {limit}"),
            None => format!("the request has {count} `{field}` or more, and the limit is {MAX_ENTRIES}"),
        }))
    }
}

fn malformed() -> Error {
    Error::Invalid("the message is not valid protobuf".into())
}
