//! Results, logs and progress bars.

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde::Serialize;
use std::{
    collections::HashMap,
    io::{IsTerminal, Write, stderr, stdout},
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};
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

/// Only vivad's own lines are logged, because a library's could quote a request. So could a panic's message.
pub fn start_logging(serving: bool) {
    let layer =
        tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal()).with_target(false);
    let own = Targets::new().with_target("vivad", if serving { Level::INFO } else { Level::WARN });
    tracing_subscriber::registry().with(layer).with(own).init();
    if serving {
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!("panicked at {}", panic.location().map_or(String::new(), ToString::to_string))
        }));
    }
}

/// A bar for each large download. Without a terminal, a line for each tenth.
pub fn download_progress() -> Progress {
    const LARGE: u64 = 5 << 20;
    let (all, bars) = (MultiProgress::new(), Mutex::new(HashMap::new()));
    let style = ProgressStyle::with_template("{bar:24} {bytes:>10} / {total_bytes:<10} {eta:>4}  {wide_msg}")
        .expect("the template is valid");
    Arc::new(move |name, done, total| {
        if total < LARGE {
            return;
        }
        let mut bars = bars.lock().unwrap_or_else(PoisonError::into_inner);
        let bar = bars.entry(name.to_owned()).or_insert_with(|| {
            all.add(ProgressBar::new(total).with_style(style.clone()).with_message(name.to_owned()))
        });
        if all.is_hidden() && (bar.position() == 0 || bar.position() * 10 / total < done * 10 / total) {
            eprintln!("{name}: {}% of {}", done * 100 / total, bytesize::ByteSize(total));
        }
        bar.set_position(done);
        if done == total {
            bar.finish();
        }
    })
}
