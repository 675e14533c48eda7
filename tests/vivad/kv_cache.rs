use crate::{fixtures::*, harness::*, logits::spec};
use vivad_engine::CandleLlm;
use vivad_models::{llm, softmax};
use vivad_ops::Device;
use vivad_text::Vocabulary;

const TOKENS: usize = 2048;
const CHUNK: usize = 256;

fn column(file: &str, index: usize) -> String {
    let table = String::from_utf8(read(data(file)).into()).unwrap();
    table.lines().skip(1).map(|line| line.split('\t').nth(index).unwrap()).collect::<Vec<_>>().join(" ")
}

struct Prediction {
    greedy: usize,
    log_likelihood: f64,
}

fn predict(config: &str, texts: &[String]) -> Vec<Prediction> {
    let spec = spec(config);
    let device = Device::cpu();
    let model = spec.model::<CandleLlm>().unwrap().build(&device).unwrap();
    let vocabulary = Vocabulary::from_json(spec.files.json("tokenizer.json").unwrap()).unwrap();
    let blocks = &Vec::from_iter(0..TOKENS as u32 / 16);
    let outputs = &Vec::from_iter(0..CHUNK);
    let mut cache = model.cache(blocks.len()).unwrap();
    let mut predictions = Vec::new();
    for text in texts {
        let tokens = &vocabulary.encode(text).unwrap()[..=TOKENS];
        for past in (0..TOKENS).step_by(CHUNK) {
            let sequence = llm::Sequence { tokens: &tokens[past..][..CHUNK], past, blocks, adapter: None, outputs };
            let logits = device.run(|| model.logits(&mut cache, &[sequence])).unwrap();
            predictions.extend(logits.into_iter().zip(&tokens[past + 1..]).map(|(logits, &next)| Prediction {
                greedy: (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap(),
                log_likelihood: f64::from(softmax(logits)[next as usize]).ln(),
            }));
        }
    }
    predictions
}

/// This is what allows the t4 profile its int8 cache. `--nocapture` prints the figures that the docs give.
#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
fn an_int8_cache_keeps_smollm2s_perplexity_and_greedy_tokens_on_real_text() {
    let texts = [
        column("audio/en_more/index.tsv", 2) + include_str!("../../LICENSE"),
        column("audio/ko_more/index.tsv", 2),
        column("text/korsts-test.tsv", 5),
    ];
    let [float, int8] = ["auto", "int8"].map(|kind| predict(&format!("{SMOLLM2}\nkv_cache = '{kind}'"), &texts));
    let count = float.len() as f64;
    let loss: f64 = float.iter().zip(&int8).map(|(float, int8)| float.log_likelihood - int8.log_likelihood).sum();
    let rise = (loss / count).exp() - 1.0;
    let agreement = float.iter().zip(&int8).filter(|(float, int8)| float.greedy == int8.greedy).count() as f64 / count;
    println!(
        "{count} tokens: perplexity rises by {:.3}%, and {:.2}% of greedy tokens agree",
        100.0 * rise,
        100.0 * agreement
    );
    assert!(rise != 0.0 && rise < 0.005 && agreement >= 0.99);
}
