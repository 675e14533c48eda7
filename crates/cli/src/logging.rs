//! The log, on standard error.

use clap::ValueEnum;
use serde_json::{Map, Value};
use std::{
    fmt,
    io::{IsTerminal, stderr},
};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields,
        format::{JsonFields, Writer},
    },
    prelude::*,
    registry::LookupSpan,
};

#[derive(clap::Args)]
pub struct Options {
    /// auto is text on a terminal, and JSON elsewhere
    #[arg(long, default_value = "auto")]
    log_format: Format,
    /// error, warn, info, debug or trace
    #[arg(long, env = "VIVAD_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Auto,
    Text,
    Json,
}

/// Only vivad's own lines are logged, because a library's could quote a request. So could a panic's message.
pub fn start(serving: Option<&Options>) {
    let (format, level) =
        serving.map_or((Format::Text, Level::WARN), |options| (options.log_format, options.log_level));
    let layer = tracing_subscriber::fmt::layer().with_writer(stderr);
    let terminal = stderr().is_terminal();
    let layer = if format == Format::Json || (format == Format::Auto && !terminal) {
        layer.fmt_fields(JsonFields::new()).event_format(FlatJson).boxed()
    } else {
        layer.with_ansi(terminal).with_target(false).boxed()
    };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("vivad", level)).init();
    if serving.is_some() {
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!("panicked at {}", panic.location().map_or(String::new(), ToString::to_string))
        }));
    }
}

/// One object a line, with a call's fields beside the event's own. A reply's fields replace its interview's.
struct FlatJson;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(&self, context: &FmtContext<S, JsonFields>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut line = Map::new();
        let mut event_fields = String::new();
        line.insert("time".into(), jiff::Timestamp::now().to_string().into());
        line.insert("level".into(), event.metadata().level().as_str().into());
        context.format_fields(Writer::new(&mut event_fields), event)?;
        let spans = context.event_scope().into_iter().flat_map(|scope| scope.from_root());
        let spans =
            spans.filter_map(|span| Some(span.extensions().get::<FormattedFields<JsonFields>>()?.fields.clone()));
        for fields in [event_fields].into_iter().chain(spans) {
            line.extend(serde_json::from_str::<Map<_, _>>(&fields).map_err(|_| fmt::Error)?);
        }
        writeln!(out, "{}", Value::from(line))
    }
}
