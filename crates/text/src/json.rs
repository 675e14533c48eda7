//! JSON that may nest deeper than serde_json's own limit of 128, as a schema of 64 objects does.

use serde::{Deserialize, de::Error as _};
use serde_json::{Deserializer, Error, Value};

/// Parsing, cloning and dropping a value recurse this deep, on a stack of 2 MiB.
pub const MAX_JSON_DEPTH: usize = 400;

/// What can be told of JSON without parsing it.
#[derive(Default)]
pub struct JsonShape {
    /// An upper bound on the number of values.
    pub values: u64,
    pub depth: usize,
}

impl JsonShape {
    pub fn of(json: &[u8]) -> Self {
        let mut shape = Self { values: 1, depth: 0 };
        let mut depth = 0usize;
        let mut is_quoted = false;
        let mut bytes = json.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                b',' => shape.values += 1,
                b'[' | b'{' => {
                    depth += 1;
                    shape.values += 1;
                    shape.depth = shape.depth.max(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        shape
    }
}

/// Parses JSON of up to [`MAX_JSON_DEPTH`] levels. A byte-order mark may come first.
pub fn parse_json(json: &[u8]) -> Result<Value, Error> {
    if JsonShape::of(json).depth > MAX_JSON_DEPTH {
        return Err(Error::custom(format!("it nests over {MAX_JSON_DEPTH} levels")));
    }
    let mut deserializer = Deserializer::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json));
    deserializer.disable_recursion_limit();
    let value = Value::deserialize(&mut deserializer)?;
    deserializer.end().map(|()| value)
}
