//! A real vocabulary for the benchmarks of text, from a GGUF file that needs no weights.

use anyhow::Result;
use std::{path::Path, sync::Arc};
use vivad_models::Gguf;
use vivad_text::{Compiler, GgufVocabulary, GrammarLimits, Vocabulary};

pub fn read(path: &Path) -> Result<(Arc<Vocabulary>, Arc<Compiler>)> {
    let file = Gguf::open(path)?;
    let vocabulary = GgufVocabulary {
        model: file.required("tokenizer.ggml.model")?,
        pre: file.optional("tokenizer.ggml.pre")?,
        tokens: file.required("tokenizer.ggml.tokens")?,
        token_type: file.required("tokenizer.ggml.token_type")?,
        merges: file.required("tokenizer.ggml.merges")?,
        scores: Vec::new(),
    };
    let vocabulary = Arc::new(vocabulary.build()?);
    let limits = GrammarLimits { schema_bytes: 1 << 20, schema_depth: 64, source_bytes: 1 << 20 };
    let ends = vec![file.required("tokenizer.ggml.eos_token_id")?];
    Ok((vocabulary.clone(), Arc::new(Compiler::new(vocabulary, ends, limits)?)))
}
