//! CSV as spreadsheets save it: the delimiter, the header and the rows.

use super::columns::{self, Column};
use crate::records::Record;
use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;
use std::path::Path;

const DELIMITERS: [u8; 3] = *b",;\t";

struct Row {
    /// As a spreadsheet counts: from 1, with blank rows, and once for a row whose cells have several lines.
    number: usize,
    cells: Vec<String>,
    has_stray_quote: bool,
}

pub fn records(path: &Path, text: &str) -> Result<Vec<Record>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let mut tables = Vec::new();
    for delimiter in DELIMITERS {
        tables.push(rows_from_header(&text, delimiter)?);
    }
    let table = tables.iter().filter_map(|rows| rows.split_first()).min_by_key(|(header, _)| header.number);
    let Some((header, rows)) = table else {
        bail!(
            "{} is neither JSON Lines, with one object a line, nor CSV with a header row that has `id` and `user`",
            path.display()
        );
    };
    let whereabouts = |row: &Row| format!("{}, row {}", path.display(), row.number);
    let columns = read_header(header).with_context(|| whereabouts(header))?;

    let mut records = Vec::new();
    for row in rows {
        // Files that were joined repeat the header.
        if row.cells == header.cells || row.cells.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        let value = read_row(row, &columns).with_context(|| whereabouts(row))?;
        records.push(Record { place: format!("row {}", row.number), value });
    }
    Ok(records)
}

/// Leaves out titles above the header. Empty if no row is a header under this delimiter.
fn rows_from_header(text: &str, delimiter: u8) -> Result<Vec<Row>> {
    let mut reader =
        ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut record = StringRecord::new();
    let mut rows: Vec<Row> = Vec::new();
    let mut number = 0;
    while reader.read_record(&mut record)? {
        // The reader skips empty lines, and a record's position is before them.
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let rest = text.get(start..).unwrap_or_default();
        let written = rest.trim_start_matches('\n');
        number += 1 + rest.len() - written.len();
        let cells: Vec<String> = record.iter().map(str::to_owned).collect();
        if !rows.is_empty() || is_header(&cells) {
            let has_stray_quote = has_stray_quote(written, &cells);
            rows.push(Row { number, cells, has_stray_quote });
        }
    }
    Ok(rows)
}

fn is_header(cells: &[String]) -> bool {
    let has_id = cells.iter().any(|cell| cell.trim().eq_ignore_ascii_case("id"));
    has_id && cells.iter().filter(|cell| !cell.trim().is_empty()).count() > 1
}

/// The reader takes any quoting, so an unclosed quote would silently swallow the rows below it.
fn has_stray_quote(mut written: &str, cells: &[String]) -> bool {
    for cell in cells {
        let proper = if written.starts_with('"') { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell.clone() };
        let Some(rest) = written.strip_prefix(proper.as_str()) else { return true };
        written = rest.get(1..).unwrap_or_default();
    }
    false
}

/// `None` for a column without a name.
fn read_header(header: &Row) -> Result<Vec<Option<Column>>> {
    let mut columns = Vec::new();
    for cell in &header.cells {
        let name = cell.trim();
        columns.push(if name.is_empty() { None } else { Some(Column::named(name)?) });
    }
    Ok(columns)
}

fn read_row(row: &Row, columns: &[Option<Column>]) -> Result<Value> {
    ensure!(!row.has_stray_quote, "a cell that starts with \" must end with it, and double each \" inside it");
    let mut filled = Vec::new();
    for (index, cell) in row.cells.iter().enumerate() {
        if cell.trim().is_empty() {
            continue;
        }
        let Some(Some(column)) = columns.get(index) else {
            bail!(
                "cell {} has no column name above it; name the column, or quote text that has the delimiter",
                index + 1
            );
        };
        filled.push((column, cell.as_str()));
    }
    columns::case(&filled)
}
