//! Results and progress bars.

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use std::{
    collections::HashMap,
    io::{Write, stdout},
    path::Path,
    sync::Arc,
};
use vivad_engine::Progress;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn report(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&(if self.json { serde_json::to_string(value)? } else { text().trim_end().into() } + "\n"))
    }

    /// Text that is shown as it comes, and that JSON output leaves out.
    pub fn show(self, text: &str) -> Result<()> {
        if self.json { Ok(()) } else { print(text) }
    }
}

pub fn print(text: &str) -> Result<()> {
    let mut out = stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn download_progress() -> Progress {
    download_progress_to(|line| eprintln!("{line}"))
}

/// A bar for each large download. Without a terminal, a line for each tenth.
pub fn download_progress_to(say: fn(String)) -> Progress {
    const LARGE: u64 = 5 << 20;
    let all = MultiProgress::new();
    let bars = Mutex::new(HashMap::new());
    let style = ProgressStyle::with_template("{bar:24} {bytes:>10} / {total_bytes:<10} {eta:>4}  {wide_msg}")
        .expect("the template is valid");
    Arc::new(move |name, done, total| {
        if total < LARGE {
            return;
        }
        let mut bars = bars.lock();
        let bar = bars.entry(name.to_owned()).or_insert_with(|| {
            all.add(ProgressBar::new(total).with_style(style.clone()).with_message(name.to_owned()))
        });
        if all.is_hidden() && (bar.position() == 0 || bar.position() * 10 / total < done * 10 / total) {
            say(format!("{name}: {}% of {}", done * 100 / total, bytesize::ByteSize(total)));
        }
        bar.set_position(done);
        if done == total {
            bar.finish();
        }
    })
}
