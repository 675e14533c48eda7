//! Case files. All of one is checked before any of it runs.

mod cells;
mod columns;
mod table;

use crate::{
    json::{hash, nfc, normal, typed},
    openai_form::flatten_case,
    records::{json_lines, read_each},
};
use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::{collections::HashMap, fmt, fs, path::Path};
use vivad_text::read_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    pub(crate) id: String,
    pub(crate) input: Input,
    pub(crate) expect: Expect,
    pub(crate) notes: Value,
    #[serde(skip)]
    pub(crate) contract_hash: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub messages: Vec<Message>,
    #[serde(default)]
    pub tools: Vec<Tool>,
    pub schema: Option<Map<String, Value>>,
    #[serde(default)]
    pub sources: HashMap<String, String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub role: String,
    pub content: Option<String>,
    #[serde(default)]
    pub tool_calls: Vec<Call>,
    #[serde(default)]
    pub tool_call_id: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub parameters: Option<Map<String, Value>>,
    /// A tool is taken to write unless the case says that it does not.
    #[serde(default = "yes")]
    pub writes: bool,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    pub name: String,
    /// An object, except where a model wrote something else.
    #[serde(default = "no_arguments")]
    pub arguments: Value,
}

impl Call {
    pub fn has_arguments(&self) -> bool {
        self.arguments != no_arguments()
    }

    /// The call in the normal form that comparisons use: NFC strings, and whole numbers as integers.
    pub fn normal(&self) -> Self {
        Self { id: self.id.clone(), name: nfc(&self.name), arguments: normal(self.arguments.clone()) }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.name.escape_debug(), self.arguments)
    }
}

fn no_arguments() -> Value {
    json!({})
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expect {
    pub tools: Option<Vec<Call>>,
    pub confirmation: Vec<String>,
    pub includes: Vec<String>,
    pub excludes: Vec<String>,
    pub fields: Map<String, Value>,
    pub grounded: bool,
}

/// Reads JSON Lines, or CSV if neither the file's extension nor its first character says JSON.
pub fn read_cases(path: &Path) -> Result<Vec<Case>> {
    let is_named_json = path.extension().is_some_and(|extension| extension == "jsonl" || extension == "json");
    let text = if is_named_json { read_text(path)? } else { read_saved_table(path)? };
    let first = text.chars().find(|&c| !c.is_whitespace() && c != '\u{feff}');
    let is_json = is_named_json || first.is_none_or(|c| c == '{');
    let records = if is_json { json_lines(path, &text)? } else { table::records(path, &text)? };
    let folder = path.parent().unwrap_or(path);
    let cases = read_each(path, records, |value| Case::read(value, folder))?;
    ensure!(!cases.is_empty(), "{} has no case", path.display());
    Ok(cases)
}

/// Excel saves plain "CSV" in the system's code page, such as CP949. A byte-order mark overrides the guess.
fn read_saved_table(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes, true);
    let (text, _, is_malformed) = detector.guess(Some(b"kr"), Utf8Detection::Allow).decode(&bytes);
    ensure!(!is_malformed, "{} is not text; in Excel, save it as \"CSV UTF-8\"", path.display());
    Ok(text.into_owned())
}

impl Case {
    fn read(mut value: Value, folder: &Path) -> Result<Self> {
        for key in ["expect", "notes"] {
            if value[key].is_null() {
                value[key] = json!({});
            }
        }
        ensure!(value["expect"].is_object(), "`expect` is not an object");
        if let Some(input) = value.get_mut("input") {
            take_files_in(input, folder)?;
        }
        flatten_case(&mut value);
        let contract_hash = hash(json!({"input": value["input"], "expect": value["expect"]}));
        let case = Self { contract_hash, ..typed(&value)? };
        case.check().map(|()| case)
    }

    fn check(&self) -> Result<()> {
        const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
        let Self { id, input, expect, .. } = self;
        ensure!(!id.trim().is_empty(), "`id` is empty");
        ensure!(!input.messages.is_empty(), "`input.messages` is empty");
        for (index, message) in input.messages.iter().enumerate() {
            ensure!(ROLES.contains(&&*message.role), "`input.messages[{index}].role` is not one of {ROLES:?}");
        }
        for (index, call) in expect.tools.iter().flatten().enumerate() {
            let is_offered = input.tools.is_empty() || input.tools.iter().any(|tool| tool.name == call.name);
            ensure!(is_offered, "`expect.tools[{index}].name` is not among `input.tools`");
            ensure!(call.arguments.is_object(), "`expect.tools[{index}].arguments` is not an object");
        }
        for (key, phrases) in
            [("confirmation", &expect.confirmation), ("includes", &expect.includes), ("excludes", &expect.excludes)]
        {
            ensure!(
                !phrases.iter().any(String::is_empty),
                "`expect.{key}` has an empty phrase, which every text contains"
            );
        }
        let is_deep = |pointer: &String| pointer.matches('/').count() > 100;
        ensure!(!expect.fields.keys().any(is_deep), "`expect.fields` has a pointer of more than 100 levels");
        if let Some(key) = expect.fields.keys().find(|key| !key.is_empty() && !key.starts_with('/')) {
            bail!("`expect.fields` has the key `{key}`, which is not a JSON Pointer such as `/{key}`");
        }
        Ok(())
    }
}

/// Inlines the files that the input names. Their content counts as part of the case, with line endings normalised.
fn take_files_in(input: &mut Value, folder: &Path) -> Result<()> {
    if let Some(tools) = input.get_mut("tools")
        && let Some(name) = tools.as_str()
    {
        let text = read_text(&folder.join(name)).context("`input.tools`")?;
        *tools = normal(serde_json::from_str(&text).with_context(|| format!("`input.tools`: {name} is not JSON"))?);
    }
    let messages = input.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, message) in messages.enumerate() {
        let Some(name) = message.as_object_mut().and_then(|message| message.remove("file")) else { continue };
        let field = format!("`input.messages[{index}].file`");
        let name = name.as_str().filter(|_| message["content"].is_null());
        let name = name.with_context(|| format!("{field} takes a file's name, in place of `content`"))?;
        message["content"] =
            normal(read_text(&folder.join(name)).context(field)?.replace("\r\n", "\n").trim_end().into());
    }
    Ok(())
}
