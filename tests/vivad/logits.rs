use crate::{fixtures::*, harness::*};
use candle_core::{
    DType,
    quantized::{GgmlDType, QTensor, gguf_file},
};
use serde_json::Value;
use std::sync::Arc;
use vivad_engine::{CandleLlm, Config, ModelSpec, Role};
use vivad_models::{Checkpoint, Gguf, llm, softmax};
use vivad_ops::{Device, KernelPath, Lora};

pub struct Model {
    llm: llm::Llm,
    config: llm::Config,
    cache: llm::Cache,
    adapters: &'static str,
    device: Device,
}

pub fn spec(config: &str) -> ModelSpec {
    tokio::task::block_in_place(|| {
        ModelSpec::read(Role::Llm, &Config::parse(config).unwrap(), Some(Arc::new(|_, _, _| ()))).unwrap()
    })
}

impl Model {
    fn new(config: &str, adapters: &'static str) -> Self {
        Self::on(Device::cpu(), KernelPath::Plain, config, adapters)
    }

    pub fn on(device: Device, kernels: KernelPath, config: &str, adapters: &'static str) -> Self {
        let spec = spec(config);
        let model = spec.model::<CandleLlm>().unwrap();
        let config = &model.config;
        let llm = model.build_with(llm::Options { kernels, ..model.options }, &device).unwrap();
        Self { cache: llm.cache(12).unwrap(), llm, config: config.clone(), adapters, device }
    }

    fn adapter(&self, name: &str) -> Option<Lora> {
        let folder = (!name.is_empty()).then(|| fixture(self.adapters).join(name))?;
        let config = serde_json::from_slice(&read(folder.join("adapter_config.json"))).unwrap();
        let weights = Checkpoint::open(&[folder.join("adapter_model.safetensors")]).unwrap();
        Some(llm::load_adapter(&config, &weights, &self.config, 16, &self.device).unwrap())
    }

    /// One batch with a sequence for each adapter, computed `chunk` tokens at a time.
    pub fn logits(&mut self, prompt: &[u32], adapters: &[&str], chunk: usize) -> Vec<Vec<f32>> {
        let adapters: Vec<_> = adapters.iter().map(|name| self.adapter(name)).collect();
        let blocks: Vec<_> = (0..4).map(|index| [8 + index, index, 4 + index]).collect();
        let steps = prompt.chunks(chunk).enumerate().map(|(index, tokens)| {
            let outputs = &[tokens.len() - 1];
            let sequences = adapters.iter().zip(&blocks).map(|(adapter, blocks)| llm::Sequence {
                tokens,
                past: index * chunk,
                blocks,
                adapter: adapter.as_ref(),
                outputs,
            });
            self.llm.logits(&mut self.cache, &sequences.collect::<Vec<_>>()).unwrap()
        });
        steps.fold(Vec::new(), |_, logits| logits)
    }

    /// Each adapter alone and whole, and then all in one batch in chunks and token by token.
    fn check(&mut self, expected: &Value, kind: &str, tolerance: f32) {
        let prompt = list(&expected["prompt"]);
        let references = expected[kind].as_object().unwrap();
        let names: Vec<_> = references.keys().map(String::as_str).collect();
        let chunked = self.logits(&prompt, &names, 19);
        let stepped = self.logits(&prompt, &names, 1);
        for (index, name) in names.iter().enumerate() {
            let alone = self.logits(&prompt, &[name], prompt.len()).remove(0);
            let reference = list(&references[*name]);
            let off = furthest(&alone[..reference.len()], &reference);
            assert!(off < tolerance, "{kind} `{name}`: {off}");
            assert!(
                name.is_empty() || furthest(&reference, &list(&references[""])) > 5.0 * tolerance,
                "`{name}` does too little"
            );
            assert!(furthest(&alone, &chunked[index]) < 1e-3 && furthest(&alone, &stepped[index]) < 1e-3);
        }
    }
}

#[test]
fn tiny_models_and_their_adapters_match_transformers_and_peft() {
    for name in ["qwen3", "llama"] {
        Model::new(&table("llm", name), name).check(&expected(name), "dense", 2e-4);
        Model::new(&table("llm", &format!("{name}/model.gguf")), name).check(&expected(name), "gguf", 2e-4);
    }
}

#[test]
fn sequences_that_share_a_prefix_get_the_logits_that_they_get_alone() {
    let Model { llm, .. } = Model::new(&table("llm", "qwen3"), "qwen3");
    let mut cache = llm.cache(50).unwrap();
    // Two prefixes of 20 blocks, taken in turns, and a block of its own for each sequence.
    let tables: Vec<Vec<u32>> =
        (0..5).map(|at| (0..20).map(|block| 2 * block + at % 2).chain([49 - at]).collect()).collect();
    let text: Vec<u32> = (0..330).map(|at| at * at % 251).collect();
    let lasts = Vec::from_iter(0..320);
    let sequence = |at: usize, past, count: usize| llm::Sequence {
        tokens: &text[at..][..count],
        past,
        blocks: &tables[at],
        adapter: None,
        outputs: if at == 1 { &[] } else { &lasts[count - 1..count] },
    };
    llm.logits(&mut cache, &[sequence(0, 0, 320), sequence(1, 0, 320)]).unwrap();
    let batch: Vec<_> = (0..5).map(|at| sequence(at, 320, 1 + at % 3)).collect();
    let alone: Vec<_> = batch.iter().flat_map(|&one| llm.logits(&mut cache, &[one]).unwrap()).collect();
    let together = llm.logits(&mut cache, &batch).unwrap();
    assert!(together.len() == 4 && furthest(&alone[0], &alone[1]) > 0.1);
    assert!(furthest(&together.concat(), &alone.concat()) < 1e-3);
}

/// llama.cpp rounds activations to 8 bits, which the reference above does not.
#[test]
fn gguf_models_match_llama_cpp() {
    for name in ["qwen3", "llama"] {
        let mut model = Model::new(&table("llm", &format!("{name}/model.gguf")), name);
        let expected = expected(name);
        let probabilities = softmax(model.logits(&list(&expected["prompt"]), &[""], 64).remove(0));
        let theirs = expected["llama_cpp"].as_object().unwrap();
        let ours: Vec<_> = theirs.keys().map(|token| probabilities[token.parse::<usize>().unwrap()].ln()).collect();
        let off = furthest(&ours, &list(&theirs.values().cloned().collect()));
        assert!(theirs.len() == 20 && off < 0.08, "{name}: {off}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn smollm2_and_its_adapter_match_peft_dense_and_over_gguf() {
    Model::new(SMOLLM2, "smollm2").check(&expected("smollm2"), "dense", 2e-3);

    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    write_gguf(&spec(SMOLLM2), &path);
    let mut model = Model::new(&format!("llm.model = {path:?}"), "smollm2");
    let expected = expected("smollm2");
    let [base, adapted] = [list(&expected["dense"][""]), list(&expected["dense"]["all"])];
    let got = model.logits(&list(&expected["prompt"]), &["", "all"], 64);
    let quantisation = furthest(&got[0][..400], &base);
    let effect = furthest(&base, &adapted);
    let off = furthest(&got[1][..400], &adapted);
    assert!(
        off < 2.0 * quantisation && off < effect / 4.0,
        "{off}, with {quantisation} by quantisation and {effect} by the adapter"
    );
}

/// As Q8_0, with the rows of queries and keys in llama.cpp's order.
fn write_gguf(spec: &ModelSpec, path: &std::path::Path) {
    use gguf_file::Value::{Array, F32, String, U32};
    let parts =
        ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"];
    let names = (0..30)
        .flat_map(|layer| parts.map(|part| format!("blk.{layer}.{part}")))
        .chain(["token_embd".into(), "output_norm".into()]);
    let convert = |name: std::string::String| {
        let own = Gguf::transformers_name(&format!("{name}.weight"));
        let shape = spec.model::<CandleLlm>().unwrap().checkpoint().shapes().find(|tensor| tensor.0 == own).unwrap().1;
        let weight = spec
            .model::<CandleLlm>()
            .unwrap()
            .checkpoint()
            .get(&own, shape.try_into().unwrap_or([1, shape[0]]))
            .unwrap();
        let mut tensor = weight.to_tensor(DType::F32, &candle_core::Device::Cpu).unwrap();
        if name.ends_with("attn_q") || name.ends_with("attn_k") {
            tensor = tensor.reshape(((), 2, 32, 576)).unwrap().transpose(1, 2).unwrap();
        }
        let dtype = if shape.len() == 1 { GgmlDType::F32 } else { GgmlDType::Q8_0 };
        (format!("{name}.weight"), QTensor::quantize(&tensor.reshape(shape).unwrap(), dtype).unwrap())
    };
    let tensors: Vec<_> = names.map(convert).collect();
    let metadata = [
        ("general.architecture", String("llama".into())),
        ("llama.context_length", U32(8192)),
        ("llama.embedding_length", U32(576)),
        ("llama.feed_forward_length", U32(1536)),
        ("llama.block_count", U32(30)),
        ("llama.attention.head_count", U32(9)),
        ("llama.attention.head_count_kv", U32(3)),
        ("llama.attention.layer_norm_rms_epsilon", F32(1e-5)),
        ("llama.rope.freq_base", F32(1e5)),
        ("tokenizer.ggml.tokens", Array(vec![String("".into()); 49_152])),
    ];
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    gguf_file::write(
        &mut std::fs::File::create(path).unwrap(),
        &metadata.each_ref().map(|(key, value)| (*key, value)),
        &tensors,
    )
    .unwrap();
}
