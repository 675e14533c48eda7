//! Text files as editors save them.

use anyhow::{Context, Result, ensure};
use std::path::Path;

/// Reads a file as UTF-8, or in the encoding that its byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not UTF-8 text; save it as UTF-8", path.display());
    ensure!(
        !text.starts_with("version https://git-lfs"),
        "{} is a Git LFS pointer; run `git lfs pull`",
        path.display()
    );
    Ok(text.into_owned())
}
