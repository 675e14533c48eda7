//! A request's constraint and tools, compiled to one grammar.

use crate::{
    Mask, Memo, Result, TextError, Tool, Vocabulary, bad_tokenizer,
    chat::{CALL_CLOSE, CALL_OPEN},
    matcher::{self, MARKERS, Matcher},
    quote::Quote,
    refuse,
    schema::{Lark, Purpose, Schema, Sources},
    source::Source,
};
use llguidance::{
    Matcher as Parser, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

const CACHED_GRAMMARS: usize = 64;
/// A larger grammar is not cached: it lists a long source's numbers, and seldom comes twice.
const MAX_CACHED_BYTES: usize = 256 << 10;
/// The compiler's stack size. It recurses as deep as a grammar nests, and only the pages that it touches become
/// resident.
const COMPILER_STACK: usize = 256 << 20;

#[derive(Clone)]
pub enum Constraint {
    JsonSchema(String),
    Regex(String),
    Lark(String),
}

#[derive(Clone, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(String),
    None,
}

/// What constrains a reply: its schema or grammar, its tools, and the sources for bound values.
#[derive(Clone, Default)]
pub struct Rules {
    pub constraint: Option<Constraint>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub max_tool_calls: Option<usize>,
    pub sources: HashMap<String, String>,
    /// The name of a source whose text is not known yet. It is assumed to offer any value, so that the rest of the
    /// request can be validated.
    pub pending_source: Option<&'static str>,
    /// What earlier forms of this request have prepared.
    pub memo: Memo,
}

#[derive(Clone, Copy)]
pub struct GrammarLimits {
    pub schema_bytes: usize,
    pub schema_depth: usize,
    pub source_bytes: usize,
}

#[derive(Default)]
pub struct Grammar {
    pub(crate) matcher: Option<Matcher>,
    pub(crate) constrained: bool,
    /// The reply is tool calls from its first byte.
    pub(crate) must_call: bool,
    pub(crate) answer: Option<Schema>,
    /// The tools that may be called.
    pub(crate) tools: Vec<(String, Schema)>,
    pub(crate) sources: Sources,
}

pub struct Compiler {
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) ends: Vec<u32>,
    /// The token mask without a grammar: every text token, and the tokens that end a turn.
    pub(crate) free: Mask,
    /// Tokens that start with a digit.
    pub(crate) digits: SimpleVob,
    tokens: Arc<matcher::Tokens>,
    factory: ParserFactory,
    limits: GrammarLimits,
    /// An LRU cache of compiled grammars, keyed by SHA-256. The most recently used is last. It has few entries,
    /// so a scan finds one as quickly as an index would.
    cache: Mutex<VecDeque<([u8; 32], Parser)>>,
}

struct Tokenizer {
    trie: TokTrie,
    vocabulary: Arc<Vocabulary>,
}

impl TokenizerEnv for Tokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            // A tokenizer may normalise its text or put a space first, but forced bytes must stay as they are.
            let exact =
                |tokens: &Vec<u32>| tokens.iter().flat_map(|&token| self.vocabulary.bytes(token)).eq(text.as_bytes());
            self.vocabulary
                .encode(text)
                .ok()
                .filter(exact)
                .unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}

impl Compiler {
    /// `ends` are the tokens that end a turn.
    pub fn new(vocabulary: Arc<Vocabulary>, ends: Vec<u32>, limits: GrammarLimits) -> Result<Self> {
        let ids = 0..vocabulary.size() as u32;
        if ends.is_empty() || !ends.iter().all(|end| ids.contains(end)) {
            return Err(bad_tokenizer("it has no token that ends a turn"));
        }
        let word = |id| match vocabulary.bytes(id) {
            bytes if bytes.is_empty() || (vocabulary.is_text(id) && !ends.contains(&id)) => bytes.to_vec(),
            markup => [&[TokTrie::SPECIAL_TOKEN_MARKER], markup].concat(),
        };
        let marker = |index| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("quote {index}").as_bytes()].concat();
        let words: Vec<_> = ids.clone().map(word).chain((0..MARKERS).map(marker)).collect();
        let trie = TokTrie::from(&TokRxInfo::new(ids.end + MARKERS, ends[0]), &words).with_eos_tokens(&ends);
        let mut free = trie.alloc_token_set();
        let mut digits = trie.alloc_token_set();
        for id in ids {
            free.set(id as usize, vocabulary.is_text(id) || ends.contains(&id));
            digits.set(id as usize, vocabulary.bytes(id).first().is_some_and(u8::is_ascii_digit));
        }
        let tokens: TokEnv = Arc::new(Tokenizer { trie, vocabulary: vocabulary.clone() });
        let mut factory = ParserFactory::new_simple(&tokens).map_err(bad_tokenizer)?;
        let parser = factory.quiet().limits_mut();
        // llguidance's verbose errors would quote the model's output.
        parser.verbose_errors = false;
        // llguidance's limits are raised so that it can follow any schema within vivad's size limits.
        parser.max_items_in_row *= 100;
        parser.step_max_items *= 200;
        parser.initial_lexer_fuel *= 10;
        parser.step_lexer_fuel *= 50;
        let tokens = Arc::new(matcher::Tokens::new(tokens));
        Ok(Self {
            vocabulary,
            ends,
            free: Mask(Arc::new(free)),
            digits,
            tokens,
            factory,
            limits,
            cache: Mutex::default(),
        })
    }

    /// The tokens that open and close a tool call, where the model has them.
    pub(crate) fn call_tokens(&self) -> Option<(u32, u32)> {
        self.vocabulary.markup(CALL_OPEN).zip(self.vocabulary.markup(CALL_CLOSE))
    }

    pub fn compile(&self, rules: &Rules) -> Result<Grammar> {
        self.check_sizes(rules)?;
        let tools = callable(rules)?;
        if rules.constraint.is_none() && tools.is_empty() {
            return Ok(Grammar::default());
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(COMPILER_STACK)
                .spawn_scoped(scope, || self.build(rules, &tools));
            let built = thread.ok().and_then(|thread| thread.join().ok());
            built.unwrap_or_else(|| refuse!("the constraint cannot be compiled"))
        })
    }

    pub fn check_sizes(&self, rules: &Rules) -> Result<()> {
        let GrammarLimits { schema_bytes, source_bytes, .. } = self.limits;
        let constraint = rules.constraint.as_ref().map_or(0, |constraint| match constraint {
            Constraint::JsonSchema(text) | Constraint::Regex(text) | Constraint::Lark(text) => text.len(),
        });
        let tools = rules.tools.iter().map(|tool| tool.name.len() + tool.schema().len()).sum();
        let sources = rules.sources.iter().map(|(name, text)| name.len() + text.len()).sum();
        for (what, got, key, limit) in [
            ("the constraint has", constraint, "schema_size", schema_bytes),
            ("the tools' schemas have", tools, "schema_size", schema_bytes),
            ("the sources have", sources, "sources_size", source_bytes),
        ] {
            if got > limit {
                refuse!("{what} {got} bytes, and `limits.{key}` is {limit}");
            }
        }
        Ok(())
    }

    fn sources(&self, rules: &Rules) -> Result<Sources> {
        let unspellable = self.tokens.unspellable_bytes();
        let mut pass = rules.memo.sources.pass();
        let mut sources = Sources::new();
        for (name, text) in &rules.sources {
            let source = if rules.pending_source == Some(name) {
                Source::pending().into()
            } else {
                pass.get_or_make(text, || Ok(Source::new(text, &unspellable).into()))?
            };
            sources.insert(name.clone(), source);
        }
        pass.finish();
        Ok(sources)
    }

    fn build(&self, rules: &Rules, tools: &[&Tool]) -> Result<Grammar> {
        let sources = self.sources(rules)?;
        let mut lark = Lark::new(self.tokens.first_marker);
        let mut add = |text: &str, purpose: Purpose| -> Result<(Schema, String)> {
            let schema = Schema::read(text, purpose, &sources, self.limits.schema_depth)?;
            schema.check(|json| self.parser(TopLevelGrammar::from_json_schema(json)).err())?;
            let rule = lark.add(&schema)?;
            Ok((schema, rule))
        };
        let must_call = matches!(rules.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let mut grammar = Grammar { constrained: rules.constraint.is_some(), must_call, ..Grammar::default() };
        let mut calls = Vec::new();
        let mut own = None;
        for tool in tools {
            let added = add(tool.schema(), Purpose::ToolArguments)
                .map_err(|error| TextError::Invalid(format!("tool `{}`: {error}", tool.name)));
            let (schema, rule) = added?;
            calls.push(format!("{} {rule}", Lark::literal(&format!("{}, \"arguments\": ", Lark::literal(&tool.name)))));
            grammar.tools.push((tool.name.clone(), schema));
        }
        let answer = match &rules.constraint {
            None => None,
            Some(Constraint::JsonSchema(text)) => {
                let (schema, rule) = add(text, Purpose::Answer)?;
                grammar.answer = Some(schema);
                Some(rule)
            }
            Some(Constraint::Regex(text)) => own
                .insert(GrammarWithLexer::from_regex(&with_ascii_digits(text)))
                .name
                .as_ref()
                .map(|name| format!("@{name}")),
            Some(Constraint::Lark(text)) => {
                let text = with_ascii_digits(text.trim_start_matches('\u{feff}'));
                own.insert(GrammarWithLexer::from_lark(text)).name.as_ref().map(|name| format!("@{name}"))
            }
        };
        let mut main = GrammarWithLexer::from_lark(self.start_rules(rules, answer, &calls) + &lark.text);
        main.name = Some("reply".into());
        let parser =
            self.parser(TopLevelGrammar { grammars: [main].into_iter().chain(own).collect(), max_tokens: None });
        let quotes = lark.quotes.into_iter().map(|(names, unit, bounds)| {
            Quote::new(names.iter().map(|name| sources[name].index(unit).clone()).collect(), bounds)
        });
        grammar.matcher = Some(match parser {
            Ok(parser) => Matcher::new(parser, quotes.collect(), self.tokens.clone()),
            // Only a schema puts a source into the grammar. llguidance's error could quote it, so it is not passed on.
            Err(_) if !sources.is_empty() && (grammar.answer.is_some() || !grammar.tools.is_empty()) => {
                refuse!("the constraint cannot be compiled, or nothing in the sources satisfies it")
            }
            Err(reason) => refuse!("the constraint cannot be compiled: {reason}"),
        });
        Ok(Grammar { sources, ..grammar })
    }

    fn start_rules(&self, rules: &Rules, answer: Option<String>, calls: &[String]) -> String {
        let (open, close) = match self.call_tokens() {
            Some((open, close)) => (format!("<[{open}]>"), format!("<[{close}]>")),
            None => (Lark::literal(CALL_OPEN), Lark::literal(CALL_CLOSE)),
        };
        let start = match (&rules.tool_choice, answer) {
            (_, Some(answer)) if calls.is_empty() => return format!("start: {answer}\n"),
            (ToolChoice::Auto, Some(answer)) => format!("{answer} | {open} calls"),
            (ToolChoice::Auto, None) if self.call_tokens().is_some() => format!("TEXT? ({open} calls)?"),
            (ToolChoice::Auto, None) => format!("TEXT? | opened calls\nopened[lazy]: TEXT? {open}"),
            _ => format!("{open} calls"),
        };
        let more = match rules.max_tool_calls.or(matches!(rules.tool_choice, ToolChoice::Named(_)).then_some(1)) {
            Some(..=1) => String::new(),
            Some(most) => format!(r#"("\n" {open} call){{0,{}}}"#, most.min(10_000) - 1),
            None => format!(r#"("\n" {open} call)*"#),
        };
        let call = format!(r#""\n{{\"name\": " ({}) "}}" "\n" {close}"#, calls.join(" | "));
        format!("start: {start}\nTEXT: /(?s:.+)/\ncalls: call {more}\ncall: {call}\n")
    }

    /// The compiled grammar, or the first line of the compiler's complaint.
    fn parser(&self, grammar: TopLevelGrammar) -> Result<Parser, String> {
        let text = serde_json::to_vec(&grammar).map_err(|error| error.to_string())?;
        let digest = Sha256::digest(&text).into();
        let lock = || self.cache.lock();
        let cached = {
            let mut cache = lock();
            cache.iter().position(|entry| entry.0 == digest).and_then(|index| cache.remove(index)).map(|entry| {
                cache.push_back((digest, entry.1.clone()));
                entry.1
            })
        };
        if let Some(matcher) = cached {
            return Ok(matcher.deep_clone());
        }
        let mut matcher = Parser::new(self.factory.create_parser(grammar));
        // An unsatisfiable grammar fails when its first token mask is computed.
        if let Err(error) = matcher.compute_mask_or_eos() {
            return Err(complaint(&matcher.get_error().unwrap_or(error.to_string())));
        }
        if let Some(warning) = matcher.grammar_warnings().first() {
            return Err(complaint(warning));
        }
        if text.len() <= MAX_CACHED_BYTES {
            let entry = (digest, matcher.deep_clone());
            let mut cache = lock();
            cache.push_back(entry);
            if cache.len() > CACHED_GRAMMARS {
                cache.pop_front();
            }
        }
        Ok(matcher)
    }
}

/// To llguidance, `\d` is a digit of any script. In a schema's `pattern`, and to users, it is 0 to 9.
fn with_ascii_digits(grammar: &str) -> String {
    let runs = grammar.split(r"\\").map(|run| run.replace(r"\d", "[0-9]").replace(r"\D", "[^0-9]"));
    runs.collect::<Vec<_>>().join(r"\\")
}

fn complaint(error: &str) -> String {
    let cause =
        error.lines().find_map(|line| line.strip_prefix("error: ")).or(error.lines().next()).unwrap_or_default();
    // llguidance's advice is cut off, because it names options that vivad does not offer.
    cause.split(". Enable").next().unwrap_or(cause).chars().take(200).collect()
}

fn callable(rules: &Rules) -> Result<Vec<&Tool>> {
    let mut names = std::collections::HashSet::new();
    for (index, tool) in rules.tools.iter().enumerate() {
        match tool.name.as_str() {
            "" => refuse!("tool {index} has no name"),
            name if !names.insert(&tool.name) => refuse!("two tools are named `{name}`"),
            _ => {}
        }
    }
    Ok(match &rules.tool_choice {
        ToolChoice::None => Vec::new(),
        ToolChoice::Required if rules.tools.is_empty() => {
            refuse!("`tool_choice` requires a call, but `tools` is empty")
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            refuse!("`tool_name` is `{name}`, which is not among `tools`")
        }
        ToolChoice::Named(name) => rules.tools.iter().filter(|tool| tool.name == *name).collect(),
        _ => rules.tools.iter().collect(),
    })
}
