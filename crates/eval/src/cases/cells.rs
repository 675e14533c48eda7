//! How the text of a table's cell becomes a JSON value.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// What Excel saves in place of text that it took for a formula, such as text that starts with `-` or `=`.
const FORMULA_ERRORS: [&str; 5] = ["#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A"];

#[derive(Clone, Copy)]
pub enum Format {
    /// Exactly as written.
    Text,
    /// Text without the white space around it.
    Name,
    Json,
    JsonOrName,
    ObjectOrText,
    /// One phrase on each line, or a JSON list of strings.
    Phrases,
    Flag,
    /// JSON if the cell parses as JSON, such as `12`, `null` or `"12"`, and otherwise text.
    Scalar,
}

impl Format {
    pub fn read(self, cell: &str) -> Result<Value> {
        let trimmed = cell.trim();
        ensure!(!FORMULA_ERRORS.contains(&trimmed), "{trimmed} is a formula's error; type ' before the cell's text");
        match self {
            Self::Text => Ok(Value::from(cell)),
            Self::Json => json(trimmed),
            Self::JsonOrName if trimmed.starts_with(['[', '{']) => json(trimmed),
            Self::Name | Self::JsonOrName => Ok(Value::from(trimmed)),
            Self::ObjectOrText => Ok(json(trimmed).ok().filter(Value::is_object).unwrap_or_else(|| Value::from(cell))),
            Self::Phrases => phrases(trimmed),
            Self::Flag => flag(trimmed),
            Self::Scalar => scalar(trimmed),
        }
    }
}

fn json(cell: &str) -> Result<Value> {
    serde_json::from_str(cell).context("it is not JSON, whose quotes are straight and double")
}

fn phrases(cell: &str) -> Result<Value> {
    // A phrase such as "[urgent]" is not a list.
    let is_list = cell.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '“', '\'', ']']));
    if is_list {
        return json(cell);
    }
    Ok(cell.lines().map(str::trim).filter(|line| !line.is_empty()).map(Value::from).collect())
}

fn flag(cell: &str) -> Result<Value> {
    match cell.to_lowercase().as_str() {
        "true" | "yes" | "1" => Ok(Value::Bool(true)),
        "false" | "no" | "0" => Ok(Value::Bool(false)),
        _ => bail!("`{cell}` is neither TRUE nor FALSE"),
    }
}

fn scalar(cell: &str) -> Result<Value> {
    if cell.eq_ignore_ascii_case("true") || cell.eq_ignore_ascii_case("false") {
        return flag(cell);
    }
    let is_ambiguous = cell.contains(',') && cell.chars().all(|c| c.is_ascii_digit() || ",.-".contains(c));
    ensure!(
        !is_ambiguous,
        "`{cell}` can be read in several ways; write a number as 1200 or 3.5, and text as \"{cell}\""
    );
    if cell.starts_with(['"', '{']) {
        return json(cell);
    }
    Ok(json(cell).unwrap_or_else(|_| Value::from(cell)))
}
