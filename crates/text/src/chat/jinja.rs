//! Jinja as transformers sets it up.

use crate::{Result, TextError};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use std::io::{self, Write};

pub fn environment(source: String, bos: &str, eos: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_global("bos_token", bos.to_owned());
    environment.add_global("eos_token", eos.to_owned());
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, "raised").with_source(TextError::Invalid(message)))
    });
    environment.add_filter("tojson", |value: Value, options: Kwargs| -> Result<String, Error> {
        Ok(match options.get::<Option<usize>>("indent")? {
            Some(indent) => write(&value, PrettyFormatter::with_indent(" ".repeat(indent).as_bytes())),
            None => to_json(&value),
        })
    });
    environment.add_template_owned("chat", source)?;
    Ok(environment)
}

pub fn render(environment: &Environment, context: &serde_json::Value) -> Result<String> {
    let rendered = environment.get_template("chat").and_then(|template| template.render(Value::from(Serde(context))));
    rendered.map_err(|error| {
        // Only a message that the template itself raised is passed on, because minijinja's own could quote a user's
        // message.
        let raised = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<TextError>());
        let cause = raised.map_or_else(|| error.kind().to_string(), TextError::to_string);
        TextError::Invalid(format!("the model's chat template refuses these messages: {cause}"))
    })
}

/// Writes JSON with the spacing of Python's `json.dumps`, which is what models were trained on.
pub fn to_json(value: &impl Serialize) -> String {
    write(value, Spaced)
}

fn write(value: &impl Serialize, formatter: impl Formatter) -> String {
    let mut bytes = Vec::new();
    let written = value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter));
    written.ok().and_then(|()| String::from_utf8(bytes).ok()).unwrap_or_default()
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
