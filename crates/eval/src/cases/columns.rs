//! What each column of a table means. A row becomes the JSON that the same case has in JSON Lines.

use super::cells::Format;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

const NAMES: &str = "id, system, system_file, messages, user, user_file, tools, schema, sources, expect.tool, \
    expect.arguments, expect.tools, confirmation, includes, excludes, fields, grounded and notes";

pub struct Column {
    name: String,
    /// Keys into the case's JSON, or into `system`, `messages`, `user` or `call`, which `case` moves into place.
    path: Vec<String>,
    format: Format,
}

impl Column {
    /// A name is `[input.|expect.]FIELD[.KEY]`. Only the key is case-sensitive.
    pub fn named(name: &str) -> Result<Self> {
        let (section, rest) = match name.split_once('.') {
            Some((first, rest)) if first.eq_ignore_ascii_case("input") => ("input", rest),
            Some((first, rest)) if first.eq_ignore_ascii_case("expect") => ("expect", rest),
            _ => ("", name),
        };
        let (field, key) = match rest.split_once('.') {
            Some((field, key)) => (field, Some(key)),
            None => (rest, None),
        };
        let field = field.to_lowercase().replace([' ', '-'], "_");
        let column = |path: &[&str], format: Format| Self {
            name: name.to_owned(),
            path: path.iter().map(|key| (*key).to_owned()).collect(),
            format,
        };
        Ok(match (section, field.as_str(), key) {
            ("", "id", None) => column(&["id"], Format::Name),
            ("" | "input", role @ ("system" | "user"), None) => column(&[role, "content"], Format::Text),
            ("" | "input", "system_file", None) => column(&["system", "file"], Format::Name),
            ("" | "input", "user_file", None) => column(&["user", "file"], Format::Name),
            ("" | "input", "messages", None) => column(&["messages"], Format::Json),
            ("" | "input", "tools", None) => column(&["input", "tools"], Format::JsonOrName),
            ("" | "input", field @ ("schema" | "sources"), None) => column(&["input", field], Format::Json),
            ("" | "input", "sources", Some(key)) => column(&["input", "sources", key], Format::Text),
            ("" | "expect", "tool", None) => column(&["call", "name"], Format::Name),
            ("" | "expect", "arguments", None) => column(&["call", "arguments"], Format::Json),
            ("" | "expect", "arguments", Some(key)) => column(&["call", "arguments", key], Format::Scalar),
            ("expect", "tools", None) => column(&["expect", "tools"], Format::Json),
            ("" | "expect", field @ ("confirmation" | "includes" | "excludes"), None) => {
                column(&["expect", field], Format::Phrases)
            }
            ("" | "expect", "fields", None) => column(&["expect", "fields"], Format::Json),
            ("" | "expect", "fields", Some(key)) => {
                let pointer = pointer(key);
                column(&["expect", "fields", pointer.as_str()], Format::Scalar)
            }
            ("" | "expect", "grounded", None) => column(&["expect", "grounded"], Format::Flag),
            ("", "notes", None) => column(&["notes"], Format::ObjectOrText),
            ("", "notes", Some(key)) => column(&["notes", key], Format::Text),
            _ => bail!("the column `{name}` is not one of {NAMES}; to keep it as a note, call it `notes.{name}`"),
        })
    }

    fn fill(&self, case: &mut Map<String, Value>, cell: &str) -> Result<()> {
        let path: Vec<&str> = self.path.iter().map(String::as_str).collect();
        put(case, &path, self.format.read(cell)?)
    }
}

/// `a.0` is `/a/0`. A JSON Pointer stays as it is.
fn pointer(key: &str) -> String {
    if key.starts_with('/') { key.to_owned() } else { format!("/{}", key.replace('.', "/")) }
}

/// Builds a case's JSON from the non-blank cells of one row.
pub fn case(cells: &[(&Column, &str)]) -> Result<Value> {
    let mut case = Map::new();
    for (column, cell) in cells {
        column.fill(&mut case, cell).with_context(|| format!("column `{}`", column.name))?;
    }
    ensure!(case.contains_key("id"), "`id` is empty");
    ensure!(case.contains_key("user") || case.contains_key("messages"), "it needs `user`, `user_file` or `messages`");

    let mut messages: Vec<Value> = Vec::new();
    messages.extend(take_message(&mut case, "system"));
    match case.remove("messages") {
        Some(Value::Array(turns)) => messages.extend(turns),
        Some(_) => bail!("column `messages`: it is not a JSON list"),
        None => {}
    }
    messages.extend(take_message(&mut case, "user"));
    put(&mut case, &["input", "messages"], Value::Array(messages))?;

    if let Some(call) = case.remove("call") {
        ensure!(call.get("name").is_some(), "`expect.arguments` needs the tool's name in `expect.tool`");
        put(&mut case, &["expect", "tools"], Value::Array(vec![call])).context("column `expect.tool`")?;
    }
    Ok(Value::Object(case))
}

fn take_message(case: &mut Map<String, Value>, role: &str) -> Option<Value> {
    let mut message = case.remove(role)?;
    message["role"] = Value::from(role);
    Some(message)
}

fn put(object: &mut Map<String, Value>, path: &[&str], value: Value) -> Result<()> {
    const TWICE: &str = "another column of this row sets the same field; fill only one of them";
    let (key, rest) = path.split_first().expect("every column has a path");
    if rest.is_empty() {
        let earlier = object.insert((*key).to_owned(), value);
        ensure!(earlier.is_none(), "{TWICE}");
        return Ok(());
    }
    let child = object.entry(*key).or_insert_with(|| json!({}));
    put(child.as_object_mut().context(TWICE)?, rest, value)
}
