use crate::{fixtures::*, generation::streamed, harness::*};
use futures::{StreamExt, future::join_all, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tonic::Code;
use vivad_proto::{generate_request::Constraint, *};

#[track_caller]
pub fn valid(schema: &Value, text: &str) -> Value {
    let value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
    let validator = jsonschema::options().should_validate_formats(true).build(schema).unwrap();
    validator.validate(&value).unwrap_or_else(|error| panic!("{error}: {text} against {schema}"));
    value
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn real_schemas_give_valid_output_or_a_refusal_by_keyword() {
    let server = &Server::start(SMOLLM2).await;
    let lines = std::fs::read_to_string(data("schemas/schemas.jsonl")).unwrap();
    let cases = stream::iter(lines.lines().zip(0..)).map(async |(line, seed)| {
        let case: Value = serde_json::from_str(line).unwrap();
        (server.generate(with_schema(&case["schema"], sampled(seed, 200))).await, case)
    });
    let mut accepted = 0;
    let mut finished = 0;
    let cases = cases.buffer_unordered(24).collect::<Vec<_>>().await;
    for (reply, case) in &cases {
        match reply {
            Ok(reply) if reply.finish_reason() == FinishReason::Length => accepted += 1,
            Ok(reply) => {
                valid(&case["schema"], &reply.text);
                accepted += 1;
                finished += 1;
            }
            Err(status) => {
                println!("{}: {}", case["id"], status.message());
                refused::<()>(Err(status.clone()), Code::InvalidArgument, &["` at /", "cannot be enforced"]);
            }
        }
    }
    println!("{accepted} of {} accepted, {finished} finished", cases.len());
    assert!(accepted * 100 >= cases.len() * 95 && finished * 2 > cases.len());
}

#[tokio::test]
async fn awkward_schemas_give_valid_output() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}, "age": {"type": "integer"}}, "required": ["kind"]});
    for schema in [
        json!({"type": "object", "properties": {"이름": {"enum": ["가", "나 \"다\"", null]}, "a/b~": {"type": "boolean"}}, "required": ["이름", "a/b~"]}),
        json!({"type": "string", "minLength": 2, "maxLength": 3}),
        json!({"enum": ["a", 1], "not": {"type": "string", "format": "only-a-note"}}),
        json!({"type": "object", "properties": {}, "additionalProperties": false}),
        json!({"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}),
        json!({"$defs": {"한 글": {"type": "boolean"}, "b": {"$anchor": "b", "const": 1}}, "type": "array", "prefixItems": [{"$ref": "#/$defs/%ED%95%9C%20%EA%B8%80"}, {"$ref": "#b"}], "items": false, "minItems": 2}),
        json!({"$defs": {"Cat": pet("cat"), "Dog": pet("dog")}, "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}], "discriminator": {"propertyName": "kind"}}),
        json!({"allOf": [pet("cat"), {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}]}),
        json!({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
        json!({"type": "array", "items": {"type": "number"}, "minItems": 3, "maxItems": 3}),
        json!({"type": "string", "format": "date"}),
        json!({"type": "object", "propertyNames": {"$ref": "#/$defs/Key"}, "additionalProperties": {"type": "boolean"}, "$defs": {"Key": {"enum": ["가", "나"]}}}),
        json!({"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": {"const": 1}}),
        json!({"$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 1}}, "properties": {"never": {"$ref": "#/$defs/a"}}}),
    ] {
        let mut finished = 0;
        for seed in 0..8 {
            let reply = server
                .generate(with_schema(&schema, sampled(seed, 400)))
                .await
                .unwrap_or_else(|error| panic!("{schema}: {error}"));
            if reply.finish_reason() == FinishReason::Stop {
                valid(&schema, &reply.text);
                finished += 1;
            }
        }
        assert!(finished > 0, "{schema}");
    }
}

/// Few values meet these schemas, so a model at random meets every overlap between their parts.
#[tokio::test]
async fn seeded_schemas_with_negations_conditions_and_sets_give_valid_output_or_a_refusal() {
    fn part(random: &mut StdRng, depth: usize) -> Value {
        let key = *["a", "b"].choose(random).unwrap();
        let choice = random.random_range(0..if depth == 0 { 7 } else { 16 });
        let mut inner = || part(random, depth - 1);
        match choice {
            0 => json!({"enum": ["x", "xy", null]}),
            1 => json!({"const": key == "a"}),
            2 => json!({"type": ["string", "null"]}),
            3 => json!({"required": [key]}),
            4 => json!({"uniqueItems": true}),
            5 => json!({"minimum": 1}),
            6 => json!({"dependentRequired": {"a": ["b"]}}),
            7 => json!({"not": inner()}),
            8 | 9 => json!({"oneOf": [inner(), inner()]}),
            10 => json!({"if": inner(), "then": inner(), "else": inner()}),
            11 => json!({"properties": {key: inner()}}),
            12 => json!({"properties": {key: inner()}, "required": [key]}),
            13 => json!({"anyOf": [inner(), inner()]}),
            14 => json!({"allOf": [inner(), inner()]}),
            _ => json!({"items": inner(), "maxItems": 3}),
        }
    }
    let scalar = json!({"enum": ["", "x", "xy", "y", null, true, false, 0, 1]});
    let few = json!({"anyOf": [
        scalar,
        {"type": "object", "properties": {"a": scalar, "b": scalar}, "additionalProperties": false},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 4},
    ]});
    let server = Server::start(&table("llm", "qwen3")).await;
    let mut random = StdRng::seed_from_u64(1);
    let mut finished = 0;
    for round in 0..400 {
        let schema = part(&mut random, 2 + round % 2);
        let schema = if round % 4 == 0 { schema } else { json!({"allOf": [few, schema]}) };
        for reply in join_all((0..6).map(|seed| server.generate(with_schema(&schema, sampled(seed, 40))))).await {
            match reply {
                Ok(reply) if reply.finish_reason() == FinishReason::Length => {}
                Ok(reply) => finished += usize::from(!valid(&schema, &reply.text).is_null()),
                refusal => refused(refusal, Code::InvalidArgument, &["cannot be enforced"]),
            }
        }
    }
    assert!(finished > 800, "{finished}");
}

#[tokio::test]
async fn pydantics_uuid4_and_decimal_hold() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let decimal = json!({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"});
    let schema = json!({"type": "array", "prefixItems": [{"type": "string", "format": "uuid4"}, decimal], "minItems": 2, "maxItems": 2});
    let output = valid(&schema, &server.generate(with_schema(&schema, sampled(1, 200))).await.unwrap().text);
    valid(&json!({"format": "uuid", "pattern": "^.{14}4"}), &output[0].to_string());
}

#[tokio::test]
async fn a_set_keeps_each_item_once_and_its_stream_adds_up() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let mut longest = 0;
    let set = json!({"type": "array", "items": {"enum": [1, 2, "가"]}, "uniqueItems": true, "minItems": 1});
    let schema = json!({"type": "array", "items": set, "minItems": 1, "maxItems": 4});
    for seed in 0..60 {
        let (text, _, done) = streamed(&server, with_schema(&schema, sampled(seed, 900))).await;
        assert_eq!(text, done.text);
        longest = longest.max(valid(&schema, &text)[0].as_array().unwrap().len());
    }
    assert!(longest > 1);
}

#[tokio::test]
async fn properties_come_in_order_and_forced_tokens_take_no_steps_of_their_own() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let schema = json!({"properties": {"z": {"const": "정해진 긴 문장입니다"}, "a": {"type": "boolean"}}, "required": ["a", "z"]});
    let reply = server.generate(with_schema(&schema, ask("", 200))).await.unwrap();
    assert!(reply.text.starts_with(r#"{"z": "정해진 긴 문장입니다", "a": "#), "{}", reply.text);
    assert!(reply.usage.unwrap().completion_tokens > 25 && server.status().await.models[0].batches < 6);
    let cut = server.generate(with_schema(&schema, ask("", 7))).await.unwrap();
    assert_eq!((cut.finish_reason(), cut.usage.unwrap().completion_tokens), (FinishReason::Length, 7));
}

#[tokio::test]
async fn a_numeral_ends_however_much_the_model_likes_digits() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let lengths = stream::iter(0..60).then(async |seed| {
        server.generate(with_schema(json!({"type": "integer"}), sampled(seed, 99))).await.unwrap().text
    });
    assert_eq!(
        lengths.map(|text| text.trim_start_matches('-').len()).collect::<Vec<_>>().await.into_iter().max(),
        Some(18)
    );
}

#[tokio::test]
async fn regexes_and_lark_grammars_hold() {
    let server = Server::start(&table("llm", "qwen3")).await;
    for seed in 0..5 {
        let text = async |constraint| {
            server.generate(GenerateRequest { constraint: Some(constraint), ..sampled(seed, 99) }).await.unwrap().text
        };
        let phone = text(Constraint::Regex("010-[0-9]{4}/[가-힣]".into())).await;
        assert!(
            phone.len() == 12
                && phone[4..8].parse::<u32>().is_ok()
                && phone[9..].starts_with(|c| ('가'..='힣').contains(&c)),
            "{phone}"
        );
        let sum =
            text(Constraint::LarkGrammar("\u{feff}start: TERM \"+\" TERM\r\nTERM: \"하나\" | \"둘\"\r\n".into())).await;
        assert!(sum.split('+').filter(|term| ["하나", "둘"].contains(term)).count() == 2, "{sum}");
    }
}

#[tokio::test]
async fn what_cannot_be_enforced_is_refused_with_its_pointer() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let inside = |schema: Value| {
        json!({"type": "object", "properties": {"ok": {"type": "null"}, "a/b": schema}, "required": ["a/b"]})
            .to_string()
    };
    let nested = |levels| r#"{"items":"#.repeat(levels) + "{}" + &"}".repeat(levels);
    assert!(server.generate(with_schema(nested(63), ask("", 3))).await.is_ok());
    for (schema, words) in [
        (inside(json!({"type": "array", "uniqueItems": true, "minItems": 2})), "/properties/a~1b/uniqueItems"),
        (inside(json!({"not": {"pattern": "a"}})), "/properties/a~1b/not"),
        (inside(json!({"type": "string", "pattern": "(?=a)b"})), "/properties/a~1b/pattern"),
        (inside(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "/properties/a~1b/oneOf"),
        (inside(json!({"$ref": "https://example.com/other.json"})), "/properties/a~1b/$ref"),
        (inside(json!({"type": "integer", "minimum": 5, "maximum": 1})), "/properties/a~1b/minimum"),
        (
            inside(json!({"properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2})),
            "/properties/a~1b/maxProperties",
        ),
        (inside(json!({"contains": {"const": 1}})), "/properties/a~1b/contains"),
        (inside(json!({"not": {}})), "/properties/a~1b"),
        (
            inside(
                json!({"dependentRequired": (0..40).map(|n| (n.to_string(), json!([format!("{n}b")]))).collect::<Value>()}),
            ),
            "/properties/a~1b",
        ),
        (inside(json!({"type": "string", "x-quotes_from": "s"})), "did you mean"),
        (inside(json!({"type": "strnig"})), "/properties/a~1b/type"),
        (json!({"$ref": "#"}).to_string(), "/$ref"),
        (inside(json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1})), "/properties/a~1b/items/$ref"),
        (json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}).to_string(), "satisf"),
        ("false".into(), "nothing satisfies"),
        ("{".into(), "not JSON"),
        (nested(64), "`limits.schema_depth` is 64"),
        (nested(5000), "`limits.schema_depth` is 64"),
        (json!({"description": "x".repeat(300_000)}).to_string(), "`limits.schema_size` is 262144"),
    ] {
        println!("{schema:.200}");
        refused(server.generate(with_schema(schema, ask("", 50))).await, Code::InvalidArgument, &[words]);
    }
    for constraint in [
        Constraint::Regex("(".into()),
        Constraint::Regex("[^\\s\\S]".into()),
        Constraint::LarkGrammar("start: missing".into()),
    ] {
        refused(
            server.generate(GenerateRequest { constraint: Some(constraint), ..ask("", 5) }).await,
            Code::InvalidArgument,
            &["compiled"],
        );
    }
}

#[tokio::test]
async fn a_digit_in_a_regex_or_grammar_is_0_to_9() {
    let server = Server::start(&table("llm", "qwen3")).await;
    for constraint in [Constraint::Regex(r"\d{9}[\d]\\d".into()), Constraint::LarkGrammar(r"start: /\d{10}\\d/".into())]
    {
        for seed in 0..10 {
            let request = GenerateRequest { constraint: Some(constraint.clone()), ..sampled(seed, 99) };
            let text = server.generate(request).await.unwrap().text;
            assert!(text.strip_suffix(r"\d").unwrap().bytes().all(|byte| byte.is_ascii_digit()), "{text}");
        }
    }
}

#[tokio::test]
async fn a_branch_that_cannot_be_enforced_is_left_out_where_another_remains() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let digits =
        json!({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,4}|(?=[\d.]{1,7}0*$)\d{0,4}\.\d{0,2}0*$)"});
    let nested = json!({"type": "array", "items": {"contains": {"const": 1}}});
    for seed in 0..10 {
        let schema = json!({"anyOf": [{"type": "number"}, digits, nested]});
        assert!(
            valid(&schema, &server.generate(with_schema(&schema, sampled(seed, 99))).await.unwrap().text).is_number()
        );
    }
    for (schema, pointer) in [
        (json!({"anyOf": [digits, {"type": "null"}]}), "/anyOf/0/pattern"),
        (json!({"anyOf": [nested, digits]}), "/anyOf/0/items/contains"),
        (json!({"not": {"anyOf": [{"type": "number"}, digits]}}), "/not"),
        (json!({"oneOf": [{"type": "string"}, digits]}), "/oneOf"),
    ] {
        refused(server.generate(with_schema(schema, ask("", 9))).await, Code::InvalidArgument, &[pointer]);
    }
}

#[tokio::test]
async fn wide_and_deep_schemas_are_served_or_refused_before_any_token() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let optional = |count: usize, value: Value| json!({"type": "object", "properties": (0..count).map(|n| (format!("p{n}"), value.clone())).collect::<Value>()});
    let nested = |levels: usize, leaf: Value| {
        (0..levels).fold(leaf, |inner, _| json!({"type": "object", "properties": {"a": inner}, "required": ["a"]}))
    };
    let quote = json!({"type": "string", "x-quote-from": "s"});
    for schema in [
        optional(1000, json!({"type": "boolean"})),
        optional(1000, quote.clone()),
        nested(64, json!({"type": "boolean"})),
        nested(64, quote),
        json!({"oneOf": (0..1500).map(|n| json!({"const": format!("값 {n}"), "title": "t"})).collect::<Value>()}),
        json!({"anyOf": (0..2500).map(|n| json!({"properties": {"k": {"const": n}}, "required": ["k"]})).collect::<Value>()}),
    ] {
        let request = GenerateRequest {
            sources: [("s".into(), "하나".into())].into(),
            ..with_schema(&schema, sampled(1, 3000))
        };
        let reply =
            server.generate(request).await.unwrap_or_else(|error| panic!("{error}: {:.99}", schema.to_string()));
        valid(&schema, &reply.text);
    }
    for (schema, words) in
        [(optional(1001, json!({})), "1000 optional"), (nested(65, json!({"type": "null"})), "nests 65 levels")]
    {
        refused(server.generate(with_schema(schema, ask("", 9))).await, Code::InvalidArgument, &[words]);
    }
}
