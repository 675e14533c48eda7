//! The registers, spills and occupancy of the hot kernels on a T4, from `ptxas`'s report. It needs no GPU.

use super::Figure;
use anyhow::{Context, Result, ensure};
use regex::Regex;
use std::{fs, process::Command};

/// The limits of a T4's multiprocessor. Registers and shared memory are allocated in multiples of their `_STEP`.
const REGISTERS: usize = 65_536;
const REGISTER_STEP: usize = 8;
const SHARED_BYTES: usize = 65_536;
const SHARED_STEP: usize = 256;
const MAX_WARPS: usize = 32;

/// The plain path's attention has no launch bounds, and its blocks have this many threads.
const PLAIN_ATTENTION: (&str, usize) = ("attention_", 128);

/// Reports on the kernels that have launch bounds (the fused step, the dense matmuls and the samplers), and on the
/// attention of `attention.cuh`.
pub fn kernel_resources(ptx: &str) -> Result<Vec<Figure>> {
    let folder = tempfile::TempDir::new()?;
    fs::write(folder.path().join("kernels.ptx"), ptx)?;
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["--verbose", "--gpu-name=sm_75", "kernels.ptx"]).current_dir(&folder);
    let output = ptxas.output().context("`--only kernels` needs the CUDA toolkit's ptxas on PATH")?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "ptxas failed: {report}");

    let mut figures = Vec::new();
    for entry in report.split("Compiling entry function '").skip(1) {
        let name = entry.split('\'').next().unwrap_or_default();
        let bounded = number(ptx, &format!(r"\.entry {name}\([^{{]*\.maxntid (\d+)"))?;
        let Some(threads) = bounded.or(name.starts_with(PLAIN_ATTENTION.0).then_some(PLAIN_ATTENTION.1)) else {
            continue;
        };
        let registers = number(entry, r"Used (\d+) registers")?.context("ptxas names no registers")?;
        let shared = number(entry, r"(\d+) bytes smem")?.unwrap_or(0);
        // An array that is indexed at run time goes to the stack, as spills do.
        let stack = number(entry, r"(\d+) bytes stack frame")?.context("ptxas names no stack")?;
        for (what, unit, value) in [
            ("registers", "a thread", registers),
            ("spills", "bytes", stack),
            ("warps", "a multiprocessor", resident_warps(threads, registers, shared)),
        ] {
            figures.push(Figure::alone(format!("{name}: {what}"), unit, value as f64));
        }
    }
    figures.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(figures)
}

fn number(text: &str, pattern: &str) -> Result<Option<usize>> {
    Ok(Regex::new(pattern)?.captures(text).map(|found| found[1].parse()).transpose()?)
}

fn resident_warps(threads: usize, registers: usize, shared_bytes: usize) -> usize {
    let by_registers = REGISTERS / (threads * registers.next_multiple_of(REGISTER_STEP));
    let by_shared = SHARED_BYTES / shared_bytes.max(1).next_multiple_of(SHARED_STEP);
    let warps = threads / 32;
    by_registers.min(by_shared).min(MAX_WARPS / warps) * warps
}

#[cfg(test)]
mod tests {
    use super::resident_warps;

    #[test]
    fn registers_or_shared_memory_bound_the_warps() {
        assert_eq!([resident_warps(128, 169, 0), resident_warps(128, 168, 0), resident_warps(128, 32, 0)], [8, 12, 32]);
        assert_eq!(resident_warps(128, 64, 34_816), 4);
    }
}
