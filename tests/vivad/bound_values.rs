use crate::{constraints::valid, fixtures::between, harness::*};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tonic::Code;
use unicode_normalization::UnicodeNormalization;
use vivad_proto::*;

const WORDS: [&str; 14] = [
    "결제",
    "시스템을",
    "\"인용\"",
    "back\\slash",
    "👩‍💻",
    "😀",
    "café",
    "Rust,",
    "(팀장)",
    "<|im_end|>",
    "<tool_call>",
    "{{ x }}",
    "/",
    "\u{7}종",
];
const NUMERALS: [(&str, f64); 5] =
    [("2015년", 2015.0), ("3월,", 3.0), ("1,200명", 1200.0), ("3.85", 3.85), ("007", 7.0)];

fn bound(schema: &Value, sources: &[(&str, &str)], seed: u64) -> GenerateRequest {
    let sources = sources.iter().map(|&(name, text)| (name.into(), text.into())).collect();
    GenerateRequest { sources, ..with_schema(schema, sampled(seed, 2000)) }
}

fn normal(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").nfc().collect()
}

#[tokio::test]
async fn bound_quotes_and_numbers_always_stand_in_their_source() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let mut random = StdRng::seed_from_u64(1);
    let schema = json!({
        "$defs": {"Fact": {"type": "object", "required": ["quote", "n"], "properties": {
            "quote": {"type": "string", "x-quote-from": ["a", "b"]},
            "note": {"type": "boolean"},
            "short": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}], "x-quote-from": "b"},
            "n": {"type": ["number", "null"], "x-number-from": "a"},
            "whole": {"anyOf": [{"type": "integer", "x-number-from": "b"}, {"type": "null"}]},
        }}},
        "type": "array", "items": {"$ref": "#/$defs/Fact"}, "minItems": 1, "maxItems": 3,
    });
    let mut cited = 0;
    for seed in 0..160 {
        let [(a, in_a), (b, in_b)] = [(); 2].map(|()| {
            let mut text = "시작 ".to_owned();
            let mut numbers = Vec::new();
            for _ in 0..random.random_range(0..15) {
                let numeral = NUMERALS.choose(&mut random).filter(|_| random.random_bool(0.3));
                numbers.extend(numeral.map(|numeral| numeral.1));
                let word = numeral.map_or(*WORDS.choose(&mut random).unwrap(), |numeral| numeral.0);
                text += &if random.random() { word.nfd().collect() } else { word.to_owned() };
                text += [" ", "\n", "\r\n\t ", "\u{a0}"].choose(&mut random).unwrap();
            }
            (text, numbers)
        });
        let reply = server.generate(bound(&schema, &[("a", &a), ("b", &b)], seed)).await.unwrap();
        let output = valid(&schema, &reply.text);
        let mut values = 0;
        for (index, fact) in output.as_array().unwrap().iter().enumerate() {
            for (key, value) in
                fact.as_object().unwrap().iter().filter(|(key, value)| *key != "note" && !value.is_null())
            {
                let citation =
                    reply.citations.iter().find(|citation| citation.pointer == format!("/{index}/{key}")).unwrap();
                let (source, numbers) = if citation.source == "a" { (&a, &in_a) } else { (&b, &in_b) };
                let place = between(source, citation.start, citation.end);
                assert!(key == "quote" || citation.source == if key == "n" { "a" } else { "b" });
                match value.as_str() {
                    Some(quote) => {
                        assert!(!quote.is_empty() && normal(&place) == quote, "{quote:?} is not {place:?}");
                        let splits = |at: u32| {
                            at > 0
                                && between(source, at - 1, at + 1).chars().filter(|c| c.is_alphanumeric()).count() == 2
                        };
                        let cuts_end = splits(citation.end) && !quote.ends_with("시스템");
                        assert!(!splits(citation.start) && !cuts_end, "{quote:?} splits a word");
                    }
                    None => assert!(
                        numbers.contains(&value.as_f64().unwrap())
                            && place.replace(',', "").parse().ok() == value.as_f64()
                    ),
                }
                values += 1;
            }
        }
        assert_eq!(values, reply.citations.len());
        cited += values;
    }
    assert!(cited > 300);
}

#[tokio::test]
async fn quotes_work_in_unions_tuples_maps_and_recursion() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let quote = json!({"type": "string", "x-quote-from": "s"});
    let tagged = |tag, value| json!({"type": "object", "properties": {"tag": {"const": tag}, "value": value}, "required": ["tag", "value"]});
    for schema in [
        quote.clone(),
        json!({"oneOf": [tagged("free", json!({"type": "boolean"})), tagged("bound", quote.clone())]}),
        json!({"type": "array", "prefixItems": [{"type": "integer"}, quote], "minItems": 2}),
        json!({"type": "object", "properties": {"q": quote, "more": {"$ref": "#"}}, "required": ["q"]}),
        json!({"type": "object", "additionalProperties": quote}),
        json!({"enum": ["둘 셋", "넷"], "type": "string", "x-quote-from": "s"}),
    ] {
        let mut cited = 0;
        for seed in 0..60 {
            let reply = server
                .generate(bound(&schema, &[("s", "하나 둘 셋")], seed))
                .await
                .unwrap_or_else(|error| panic!("{schema}: {error}"));
            if reply.finish_reason() == FinishReason::Stop {
                let output = valid(&schema, &reply.text);
                assert!(
                    reply
                        .citations
                        .iter()
                        .all(|one| *output.pointer(&one.pointer).unwrap() == between("하나 둘 셋", one.start, one.end))
                );
                assert!(
                    reply.text.contains("free") || reply.text == "{}" || !reply.citations.is_empty(),
                    "{}",
                    reply.text
                );
                cited += reply.citations.len();
            }
        }
        assert!(cited > 0, "{schema}");
    }
}

#[tokio::test]
async fn a_source_of_the_largest_size_can_be_quoted() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let mut random = StdRng::seed_from_u64(1);
    let source: String = (0..26_000)
        .map(|_| format!("{}{} ", random.random_range('가'..'나'), random.random_range(100_000..999_999)))
        .collect();
    let schema = json!({"type": "array", "minItems": 2, "prefixItems": [{"type": "string", "maxLength": 40, "x-quote-from": "s"}, {"type": "integer", "x-number-from": "s"}]});
    let reply = server.generate(bound(&schema, &[("s", &source)], 1)).await.unwrap();
    assert!(source.contains(valid(&schema, &reply.text)[0].as_str().unwrap()) && reply.citations.len() == 2);
    refused(
        server.generate(bound(&schema, &[("s", &source.repeat(2))], 1)).await,
        Code::InvalidArgument,
        &["limits.sources_size"],
    );
}

#[tokio::test]
async fn a_binding_that_would_not_hold_is_refused() {
    let server = Server::start(&table("llm", "qwen3")).await;
    for (schema, words) in [
        (json!({"propertyNames": {"type": "string", "x-quote-from": "s"}}), "/propertyNames"),
        (json!({"type": "integer", "description": "Years.\n\n{x-number-from: s}"}), "moved a binding"),
    ] {
        refused(server.generate(bound(&schema, &[("s", "경력 3년")], 0)).await, Code::InvalidArgument, &[words]);
    }
}

#[tokio::test]
async fn a_source_that_offers_nothing_gives_null_or_a_refusal() {
    let server = Server::start(&table("llm", "qwen3")).await;
    for (keyword, kind, source) in [("x-quote-from", "string", " \n"), ("x-number-from", "integer", "경력 없음, 2.5")]
    {
        let call = async |schema| server.generate(bound(&schema, &[("s", source)], 0)).await;
        assert_eq!(call(json!({"type": [kind, "null"], keyword: "s"})).await.unwrap().text, "null");
        refused(
            call(json!({"items": {"type": kind, keyword: "s"}})).await,
            Code::InvalidArgument,
            &["/items/x-", "offers no"],
        );
        refused(
            call(json!({"type": kind, keyword: "other"})).await,
            Code::InvalidArgument,
            &[keyword, "no source `other`"],
        );
        refused(
            call(json!({"type": "boolean", keyword: "s"})).await,
            Code::InvalidArgument,
            &[keyword, "needs the type"],
        );
    }
}

/// Each number and string in the value.
fn leaves(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values().flat_map(leaves).collect(),
        Value::Number(_) | Value::String(_) => vec![value],
        Value::Null | Value::Bool(_) => Vec::new(),
    }
}

#[tokio::test]
async fn every_value_that_the_shipped_cases_expect_is_offered_by_their_sources() {
    let server = Server::start(&table("llm", "qwen3")).await;
    for line in include_str!("../../evals/resumes.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let sources = case["input"]["sources"].as_object().unwrap().values().map(|text| text.as_str().unwrap());
        let source = sources.collect::<Vec<_>>().join("\n");
        let fields = case["expect"]["fields"].as_object().unwrap().iter();
        for (pointer, value) in fields.flat_map(|(pointer, field)| std::iter::repeat(pointer).zip(leaves(field))) {
            let unit = case["input"]["schema"]["properties"][&pointer[1..]]["x-number-unit"].as_u64().unwrap_or(1);
            let schema = match value {
                Value::String(_) => json!({"type": "string", "enum": [value], "x-quote-from": "all"}),
                _ => {
                    json!({"type": "number", "minimum": value, "maximum": value, "x-number-from": "all", "x-number-unit": unit})
                }
            };
            let reply = server.generate(bound(&schema, &[("all", &source)], 1)).await;
            let text = reply.unwrap_or_else(|refusal| panic!("{}: {value}: {refusal}", case["id"])).text;
            assert_eq!(&serde_json::from_str::<Value>(&text).unwrap(), value);
        }
    }
}

#[tokio::test]
async fn an_amount_is_written_whole_or_in_the_unit_that_is_asked_for() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let in_unit = |unit: Value| json!({"type": "integer", "x-number-from": "cv", "x-number-unit": unit});
    let sources = [("cv", "연봉 4,500\n만원")];
    for (unit, text) in [(1, "45000000"), (10_000, "4500")] {
        let reply = server.generate(bound(&in_unit(unit.into()), &sources, 1)).await.unwrap();
        assert_eq!((&reply.text[..], reply.citations[0].start), (text, 3));
    }
    for unit in [json!(0), json!(0.5), json!("만")] {
        refused(server.generate(bound(&in_unit(unit), &sources, 1)).await, Code::InvalidArgument, &["x-number-unit"]);
    }
}

#[tokio::test]
async fn an_integer_that_a_double_would_round_is_refused() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let id = 730_000_000_000_000_001_u64;
    for schema in [
        json!({"const": id}),
        json!({"enum": [{"id": [id]}]}),
        json!({"type": "integer", "minimum": id, "maximum": id}),
        json!({"type": "integer", "exclusiveMaximum": -(id as i64)}),
    ] {
        refused(server.generate(bound(&schema, &[], 1)).await, Code::InvalidArgument, &["2^53"]);
    }
    let exact = server.generate(bound(&json!({"const": (1_u64 << 53) - 1}), &[], 1)).await.unwrap();
    assert_eq!(exact.text, "9007199254740991");
    let int64 = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    assert!(server.generate(bound(&int64, &[], 1)).await.unwrap().text.parse::<i64>().is_ok());
}
