//! Times bound quotes on a real vocabulary: `cargo bench --bench quotes -- VOCABULARY.gguf TEXT…`
//!
//! Each text is repeated or cut to 20 kB and to 256 KiB. Tokens are drawn at random from each mask.

mod qwen;

use anyhow::{Context, Result};
use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::json;
use std::{path::Path, sync::Arc, time::Instant};
use vivad_text::{
    Compiler, Constraint, Guide, Reply, ReplyOptions, Rules, Sampled, Sampling, SamplingParams, read_text,
};

const REPLIES: usize = 9;

/// Milliseconds: of each preparation, and of each mask. Both are sorted.
fn measure(compiler: &Arc<Compiler>, source: &str, min: usize, max: usize) -> Result<[Vec<f64>; 2]> {
    let quote = json!({"type": "string", "x-quote-from": "s", "minLength": min, "maxLength": max});
    let schema = json!({"type": "array", "items": quote, "minItems": 1000});
    let constraint = Some(Constraint::JsonSchema(schema.to_string()));
    let rules = Rules { constraint, sources: [("s".into(), source.into())].into(), ..Rules::default() };
    let params = SamplingParams::new(Sampling::default(), Sampling::default())?;
    let mut random = StdRng::seed_from_u64(1);
    let mut preparations = Vec::new();
    let mut masks = Vec::new();
    for _ in 0..REPLIES {
        let start = Instant::now();
        let options = ReplyOptions { max_tokens: 700, ..ReplyOptions::default() };
        let mut guide =
            Guide::new(Reply::new(compiler.clone(), compiler.compile(&rules)?, options)?, &params, &[], 15)?;
        preparations.push(start.elapsed().as_secs_f64() * 1000.0);
        let mut chosen = Vec::new();
        loop {
            let start = Instant::now();
            let Some(_) = guide.advance(&chosen, f64::INFINITY)? else { break };
            let mask = &guide.choices()?[0].allowed;
            masks.push(start.elapsed().as_secs_f64() * 1000.0);
            let words = mask.words().iter().zip(0..).filter(|(word, _)| **word != 0);
            let tokens = words.flat_map(|(_, index)| 32 * index..32 * index + 32).filter(|&token| mask.allows(token));
            chosen = Vec::from_iter(
                tokens.collect::<Vec<_>>().choose(&mut random).map(|&token| Sampled { token, logprob: 0.0 }),
            );
        }
    }
    Ok([preparations, masks].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times
    }))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let (_, compiler) = qwen::read(Path::new(&arguments.next().context("name a GGUF file, and then texts")?))?;
    for path in arguments {
        let text = read_text(Path::new(&path))?;
        for bytes in [20_000, 256 << 10] {
            let source = text.repeat(bytes / text.len() + 1);
            for (min, max) in [(0, 1_000_000), (10, 200), (37, 37)] {
                let [preparations, masks] = measure(&compiler, &source[..source.floor_char_boundary(bytes)], min, max)?;
                let mask = |share: f64| masks[(share * (masks.len() - 1) as f64) as usize];
                println!(
                    "{path}, {bytes} bytes, {min} to {max} characters: prepared in {:.1} ms; masks p50 {:.3}, p99 {:.3}, worst {:.3} ms",
                    preparations[REPLIES / 2],
                    mask(0.5),
                    mask(0.99),
                    mask(1.0)
                );
            }
        }
    }
    Ok(())
}
