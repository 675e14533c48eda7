//! Bound quotes on real vocabularies, with no model: any token that the mask allows may be the one that is chosen.

use crate::{constraints::valid, fixtures::*, harness::SMOLLM2, prompts::vocabulary};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use std::sync::Arc;
use vivad_engine::{Config, ModelSpec, Role};
use vivad_text::*;

struct Model {
    vocabulary: Arc<Vocabulary>,
    compiler: Arc<Compiler>,
}

impl Model {
    fn both() -> [Self; 2] {
        let config = Config::parse(SMOLLM2).unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _entered = runtime.enter();
        let files = ModelSpec::read(Role::Llm, &config, Some(Arc::new(|_, _, _| ()))).unwrap().files;
        let smollm2 = Arc::new(Vocabulary::from_json(files.json("tokenizer.json").unwrap()).unwrap());
        [vocabulary(data("qwen/ggml-vocab-qwen2.gguf")), smollm2].map(|vocabulary| {
            let limits = GrammarLimits { schema_bytes: 256 << 10, schema_depth: 64, source_bytes: 256 << 10 };
            let ends = vec![vocabulary.markup("<|im_end|>").unwrap()];
            Self { compiler: Arc::new(Compiler::new(vocabulary.clone(), ends, limits).unwrap()), vocabulary }
        })
    }

    /// `choose` is given the mask and the bytes so far.
    fn write(
        &self,
        schema: &Value,
        source: &str,
        mut choose: impl FnMut(&Mask, &[u8]) -> u32,
    ) -> Result<Outcome, TextError> {
        let constraint = Some(Constraint::JsonSchema(schema.to_string()));
        let rules = Rules { constraint, sources: [("s".into(), source.into())].into(), ..Rules::default() };
        let options = ReplyOptions { max_tokens: 1500, ..ReplyOptions::default() };
        let reply = Reply::new(self.compiler.clone(), self.compiler.compile(&rules)?, options)?;
        let mut guide = Guide::new(reply, &SamplingParams::new(Sampling::default(), Sampling::default())?, &[], 0)?;
        let mut written = Vec::new();
        let mut chosen = Vec::new();
        while let Some(next) = guide.advance(&chosen, 1.0).unwrap_or_else(|error| panic!("{error}: {schema}")) {
            written.extend(next.tokens.iter().flat_map(|&token| self.vocabulary.bytes(token)));
            let token = choose(&guide.choices().unwrap()[0].allowed, &written);
            chosen = vec![vivad_text::Sampled { token, logprob: 0.0 }];
        }
        Ok(guide.reply.finish())
    }

    /// Writes the text in the tokens that the model was trained on, each of which the mask must allow.
    fn dictate(&self, schema: &Value, source: &str, text: &str) -> Outcome {
        let tokens = self.vocabulary.encode(text).unwrap();
        let choose = |mask: &Mask, written: &[u8]| {
            let mut length = 0;
            let next = tokens.iter().find(|&&token| {
                length += self.vocabulary.bytes(token).len();
                length > written.len()
            });
            assert!(mask.allows(*next.unwrap()), "after {}", String::from_utf8_lossy(written));
            *next.unwrap()
        };
        let outcome = self.write(schema, source, choose).unwrap();
        assert_eq!((outcome.finish, outcome.text.as_str()), (Finish::Stop, text));
        outcome
    }
}

fn any_allowed(mask: &Mask, random: &mut StdRng) -> u32 {
    let words = mask.words().iter().zip(0..).filter(|(word, _)| **word != 0);
    let tokens = words.flat_map(|(_, index)| 32 * index..32 * index + 32).filter(|&token| mask.allows(token));
    *tokens.collect::<Vec<_>>().choose(random).unwrap()
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
fn a_quote_that_was_accepted_never_fails_whatever_its_source_and_bounds() {
    let texts =
        ["text/korsts-test.tsv", "audio/en_more/index.tsv"].map(|name| std::fs::read_to_string(data(name)).unwrap());
    let odd = "\"인용\" back\\slash 👩‍💻 \u{7}종 \u{40000}가 <|im_end|> ... ?! 3천만 원을 C++로 ";
    let sources = [&texts[0], &texts[1].repeat(40), &odd.repeat(4000), &"a ".repeat(1 << 17), &"가".repeat(300)];
    let mut random = StdRng::seed_from_u64(1);
    for model in Model::both() {
        let mut finished = 0;
        for round in 0..150 {
            let source = sources[round % sources.len()];
            let source = &source
                [..source.floor_char_boundary(if round < 10 { 255 << 10 } else { random.random_range(9..9000) })];
            let min = *[0, 0, 10, 37, 200].choose(&mut random).unwrap();
            let max = min + *[0, 3, 40, 100_000].choose(&mut random).unwrap();
            let quote = json!({"type": "string", "x-quote-from": "s", "minLength": min, "maxLength": max});
            let schema = json!({"type": "array", "items": quote, "minItems": 2, "maxItems": 3});
            match model.write(&schema, source, |mask, _| any_allowed(mask, &mut random)) {
                Ok(outcome) if outcome.finish == Finish::Length => {}
                Ok(outcome) => {
                    let quotes = valid(&schema, &outcome.text);
                    assert_eq!(outcome.citations.len(), quotes.as_array().unwrap().len());
                    for Citation { pointer, span: Span { points: range, .. }, .. } in outcome.citations {
                        let place = between(source, range.start as u32, range.end as u32);
                        assert_eq!(
                            *quotes.pointer(&pointer).unwrap(),
                            place.split_whitespace().collect::<Vec<_>>().join(" ")
                        );
                    }
                    finished += 1;
                }
                Err(refusal) => assert!(refusal.to_string().contains("offers no such value"), "{refusal}"),
            }
        }
        assert!(finished > 75, "{finished}");
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
fn a_quote_can_be_written_in_its_natural_tokens_and_a_number_is_cited_inside_it() {
    let source =
        "2019년 3월 입사, AWS S3 운영, 경력 3년. 삼성전자에서 Python과 PostgreSQL로 개발했습니다. 연봉 3천만 원";
    let quote = json!({"type": "string", "x-quote-from": "s"});
    let fact = json!({"properties": {"q": quote, "y": {"type": "integer", "x-number-from": "s"}}, "required": ["q"]});
    let facts = r#"[{"q": "3월 입사,", "y": 3}, {"q": "경력 3년.", "y": 3}, {"q": "삼성전자"}, {"q": "PostgreSQL로 개발했습니다."}, {"q": "연봉 3천만 원", "y": 30000000}]"#;
    let tagged =
        |value: &Value, tag: &str| json!({"properties": {"v": value, "tag": {"const": tag}}, "required": ["v", "tag"]});
    let either = json!({"anyOf": [tagged(&quote, "bound"), tagged(&json!({"type": "string"}), "free")]});
    for model in Model::both() {
        let citations = model.dictate(&json!({"type": "array", "items": fact}), source, facts).citations;
        let numbers = citations.into_iter().filter(|one| one.pointer.ends_with("/y"));
        let places: Vec<_> =
            numbers.map(|one| between(source, one.span.points.start as u32, one.span.points.end as u32 + 1)).collect();
        assert_eq!(places, ["3월", "3년", "3천만 "]);
        for text in
            [r#"{"v": "Python", "tag": "bound"}"#, r#"{"v": "Python", "tag": "free"}"#, r#"{"v": "Go", "tag": "free"}"#]
        {
            assert_eq!(model.dictate(&either, source, text).citations.len(), usize::from(text.contains("bound")));
        }
    }
}
