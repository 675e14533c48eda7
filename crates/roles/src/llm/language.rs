//! A language model's tokenizer, chat template and recommended sampling, from its own files.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::sync::Arc;
use vivad_config::Limits;
use vivad_models::{Gguf, llm};
use vivad_store::Files;
use vivad_text::{ChatTemplate, Compiler, GgufVocabulary, GrammarLimits, Sampling, Vocabulary, read_text};

/// These tokens end a turn in any vocabulary that has them. Converted files often name only one.
const TURN_ENDS: [&str; 4] = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>"];
const NO_TEMPLATE: &str = "it has no chat template; use the model's instruct or chat version";

pub struct Language {
    pub template: Arc<ChatTemplate>,
    pub compiler: Arc<Compiler>,
    /// The recommended sampling with thinking off, and then with thinking on.
    pub recommended: [Sampling; 2],
}

struct Stated {
    vocabulary: Vocabulary,
    template: String,
    bos: String,
    eos: String,
    ends: Vec<u32>,
    sampling: Sampling,
    architecture: String,
}

impl Language {
    pub fn read(files: &Files, gguf: Option<&Gguf>, model: &llm::Config, limits: &Limits) -> Result<Self> {
        let mut stated = match gguf {
            Some(gguf) => from_gguf(gguf)?,
            None => from_transformers(files)?,
        };
        ensure!(stated.vocabulary.size() <= model.vocabulary, "its tokenizer has more tokens than its weights");
        let vocabulary = Arc::new(stated.vocabulary);
        stated
            .ends
            .extend([stated.eos.as_str()].into_iter().chain(TURN_ENDS).filter_map(|text| vocabulary.markup(text)));
        stated.ends.sort();
        stated.ends.dedup();
        let limits = GrammarLimits {
            schema_bytes: limits.schema_size.0 as usize,
            schema_depth: limits.schema_depth,
            source_bytes: limits.sources_size.0 as usize,
        };
        // Qwen3's makers recommend different sampling with and without thinking, and its files hold one setting at
        // most.
        let qwen3 = |temperature, top_p| Sampling {
            temperature: Some(temperature),
            top_p: Some(top_p),
            top_k: Some(20),
            ..Sampling::default()
        };
        let recommended =
            if stated.architecture == "qwen3" { [qwen3(0.7, 0.8), qwen3(0.6, 0.95)] } else { [stated.sampling; 2] };
        Ok(Self {
            template: ChatTemplate::new(stated.template, &stated.bos, &stated.eos, vocabulary.clone())?.into(),
            compiler: Arc::new(Compiler::new(vocabulary, stated.ends, limits)?),
            recommended,
        })
    }
}

/// The chat template that transformers would read from these files.
pub fn read_template(files: &Files) -> Result<Option<String>> {
    let tokenizer: Value = files.optional("tokenizer_config.json")?.unwrap_or_default();
    let named = tokenizer["chat_template"].as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    let inline = named.map_or(&tokenizer["chat_template"], |named| &named["template"]).as_str().map(str::to_owned);
    let template = files.find("chat_template.jinja")?.map(|path| read_text(&path)).transpose()?.or(inline);
    Ok(template.map(|template| template.replace("\r\n", "\n")))
}

fn from_transformers(files: &Files) -> Result<Stated> {
    let config: Value = files.json("config.json")?;
    let tokenizer: Value = files.json("tokenizer_config.json")?;
    let generation: Value = files.optional("generation_config.json")?.unwrap_or_default();
    let token =
        |key: &str| tokenizer[key].as_str().or(tokenizer[key]["content"].as_str()).unwrap_or_default().to_owned();
    let ends = [&generation, &config].map(|json| &json["eos_token_id"]).into_iter();
    let ends = ends.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let number = |key: &str| generation[key].as_f64().map(|value| value as f32);
    Ok(Stated {
        vocabulary: Vocabulary::from_json(files.json("tokenizer.json")?)?,
        template: read_template(files)?.context(NO_TEMPLATE)?,
        bos: token("bos_token"),
        eos: token("eos_token"),
        ends: ends.filter_map(Value::as_u64).map(|id| id as u32).collect(),
        sampling: Sampling {
            temperature: number("temperature"),
            top_p: number("top_p"),
            top_k: number("top_k").map(|k| k as u32),
            ..Sampling::default()
        },
        architecture: config["model_type"].as_str().unwrap_or_default().into(),
    })
}

fn from_gguf(file: &Gguf) -> Result<Stated> {
    let vocabulary = GgufVocabulary {
        model: file.required("tokenizer.ggml.model")?,
        pre: file.optional("tokenizer.ggml.pre")?,
        tokens: file.required("tokenizer.ggml.tokens")?,
        token_type: file.required("tokenizer.ggml.token_type")?,
        merges: file.optional("tokenizer.ggml.merges")?.unwrap_or_default(),
        scores: file.optional("tokenizer.ggml.scores")?.unwrap_or_default(),
    };
    let [bos, eos, turn] =
        ["bos", "eos", "eot"].map(|name| file.optional::<u32>(&format!("tokenizer.ggml.{name}_token_id")));
    let text = |id: Option<u32>| id.and_then(|id| vocabulary.tokens.get(id as usize)).cloned().unwrap_or_default();
    let eos = eos?;
    Ok(Stated {
        template: file.optional("tokenizer.chat_template")?.context(NO_TEMPLATE)?,
        bos: text(bos?),
        eos: text(eos),
        ends: eos.into_iter().chain(turn?).collect(),
        sampling: Sampling {
            temperature: file.optional("general.sampling.temp")?,
            top_p: file.optional("general.sampling.top_p")?,
            top_k: file.optional("general.sampling.top_k")?,
            ..Sampling::default()
        },
        architecture: file.required("general.architecture")?,
        vocabulary: vocabulary.build()?,
    })
}
