//! Faults to plant in the kernels. Each is an edit of their source, compiled to PTX that runs in place of the binary's.

use super::Card;
use std::{fs, path::Path, process::Command};

/// Replaces text in a file of `crates/ops/kernels`.
type Edit = (&'static str, &'static str, &'static str);

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// The file whose kernels are replaced.
    kernels: &'static str,
    edit: Edit,
}

const NO_RESCALE: Edit = ("flash.cuh", "fast_exp2(row_max[h] - top)", "1.0f");
const NO_SCORES: Edit = ("flash.cuh", "mma_16x8x8(scores[k], query[d + i], b[i]);", ";");

/// A softmax that never rescales, attention that ignores Q and K, and a last tile of keys that is dropped. These are in
/// the attention of every encoder on every path, and of the LLM's plain path.
pub const ATTENTION: [Fault; 3] = [
    Fault { kernels: "attention.cuh", edit: NO_RESCALE },
    Fault { kernels: "attention.cuh", edit: NO_SCORES },
    Fault::of(("attention.cuh", "start < end_key;", "start + (start > split * split_keys) * tile.KEYS < end_key;")),
];

pub const PLAIN_LORA: Fault = Fault::of(("lora.cuh", "base[at] + sum", "base[at]"));
pub const PLAIN_ROPE: Fault =
    Fault::of(("rows.cuh", "angles += size_t(blockIdx.x)", "angles += size_t(blockIdx.x / 2 * 2)"));
pub const FUSED_LORA: Fault =
    Fault { kernels: "fused/rows.cuh", edit: ("fused/lora.cuh", "if (!adapter.factors) return;", "return;") };

/// The same three faults in both of the fused step's attention kernels, a skipped LoRA, and wrong RoPE positions.
pub const FUSED_STEP: [Fault; 8] = [
    Fault { kernels: "fused/prefill_attention.cuh", edit: NO_RESCALE },
    Fault { kernels: "fused/prefill_attention.cuh", edit: NO_SCORES },
    Fault::of((
        "fused/prefill_attention.cuh",
        "start < tile.end_key;",
        "start + (start > tile.first_key) * keys.KEYS < tile.end_key;",
    )),
    Fault::of(("fused/paged_attention.cuh", "fast_exp2(row_max[h] - top)", "1.0f")),
    Fault::of(("fused/paged_attention.cuh", "mma_16x8x8(scores[j % 2]", "if (false) mma_16x8x8(scores[j % 2]")),
    Fault::of((
        "fused/paged_attention.cuh",
        "start < tile.end_key;",
        "start + (start > tile.first_key) * BLOCK_TOKENS < tile.end_key;",
    )),
    FUSED_LORA,
    Fault::of(("fused/rows.cuh", "angles + size_t(token) * WIDTH", "angles + size_t(token / 2 * 2) * WIDTH")),
];

pub const WILD_WRITE: Fault = Fault::of(("fused/rows.cuh", "own[1] = {", "own[1 << 28] = {"));
pub const WRONG_ROW_SCALE: Fault =
    Fault::of(("dense/prepare.cuh", "max_abs / 127.0f + 0.0f", "max_abs / 100.0f + 0.0f"));
/// Only an encoder's many rows reach the tiled matmul.
pub const TILED_MATMUL: Fault =
    Fault::of(("dense/tiled_matmul.cuh", "if (matmul.gelu) {", "if (matmul.gelu && matmul.rows < 1000) {"));

impl Fault {
    const fn of(edit: Edit) -> Self {
        Self { kernels: edit.0, edit }
    }

    /// A card on which the fault is planted. A wrong kernel may do what the virtual T4 reports.
    pub fn plant(self) -> Card {
        let card = Card::new().with_own_log();
        let source = card.path("kernels");
        let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/ops/kernels");
        assert!(Command::new("cp").arg("-r").args([&original, &source]).status().unwrap().success());
        let (file, before, after) = self.edit;
        let text = fs::read_to_string(source.join(file)).unwrap();
        assert_eq!(text.matches(before).count(), 1, "{self:?}");
        fs::write(source.join(file), text.replace(before, after)).unwrap();

        let ptx = card.path("planted.ptx");
        let mut nvcc = Command::new("nvcc");
        nvcc.env_remove("NVCC_PREPEND_FLAGS").env_remove("NVCC_APPEND_FLAGS");
        nvcc.args(["--ptx", "-arch=compute_75", "-std=c++17", "-w", "-x", "cu", "-o"]).arg(&ptx);
        assert!(nvcc.arg(source.join(self.kernels)).status().unwrap().success());
        card.with("VT4_REPLACE", ptx)
    }
}
