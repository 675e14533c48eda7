//! `vivad interview`

use crate::{
    connection::Server,
    live::{Line, SAMPLE_IMAGE, Script, to_pcm},
    terminal::{Output, read},
};
use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::value_parser;
use std::{path::PathBuf, time::Duration};
use vivad_engine::simulation::LISTENING_S;
use vivad_proto::{Crop, ExtractFeaturesRequest};

#[derive(clap::Args)]
pub struct Arguments {
    /// The recording of one answer
    file: PathBuf,
    /// Interviews at once; their starts are spread over the length of a turn
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    streams: u16,
    /// Answers in each interview
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    answers: u16,
    /// Ask for no replies, and play the answers with no pause between them
    #[arg(long)]
    no_replies: bool,
    /// How long the person listens to each reply
    #[arg(long, default_value_t = LISTENING_S as u16, conflicts_with = "no_replies")]
    listen_seconds: u16,
    /// Press no button: silence follows each answer, and waits count from its last word. It needs replies
    #[arg(long, conflicts_with = "no_replies")]
    hands_free: bool,
    /// Generations to keep running beside the interviews
    #[arg(long, default_value_t = 0)]
    generations: u8,
    /// The frame to send each second [default: a drawn face]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// A code such as ko, or auto [default: the server's]
    #[arg(long)]
    language: Option<String>,
    #[command(flatten)]
    server: Server,
}

pub async fn run(arguments: Arguments, output: Output) -> Result<()> {
    let script = Script {
        pcm: to_pcm(read(&arguments.file)?.into())?,
        image: Some(
            arguments.image.as_deref().map(read).transpose()?.map_or(Bytes::from_static(SAMPLE_IMAGE), Bytes::from),
        ),
        language: arguments.language.unwrap_or_default(),
        answers: arguments.answers.into(),
        listening: (!arguments.no_replies).then(|| Duration::from_secs(arguments.listen_seconds.into())),
        is_hands_free: arguments.hands_free,
    };
    ensure!(
        !arguments.hands_free || arguments.listen_seconds >= 5,
        "`--hands-free` needs `--listen-seconds` of 5 or more, for an answer to end in"
    );
    let (mut client, _) = arguments.server.connect().await?;
    if let Some(image) = script.image.clone().filter(|_| arguments.image.is_some()) {
        let crops = vec![Crop { image, ..Default::default() }];
        for features in client.extract_features(ExtractFeaturesRequest { crops }).await?.into_inner().features {
            ensure!(features.error.is_empty(), "{}", features.error);
        }
    }
    eprintln!(
        "playing {:.1} s in real time",
        (script.turn() * u32::from(arguments.answers - 1) + script.duration()).as_secs_f32()
    );
    output.show("stream       wait  text\n")?;
    // A write error is ignored here, because the final report fails on a closed output too.
    let show =
        |Line { stream, wait_ms, text, .. }| drop(output.show(&format!("{stream:>6} {wait_ms:>7.0} ms  {text}\n")));
    let report = script.load(&client, arguments.streams.into(), arguments.generations.into(), show).await?;
    let has_words = report.answers.iter().any(|line| !line.text.is_empty());
    ensure!(has_words || !arguments.hands_free, "no words were heard in the recording, so no answer could end");
    output.report(&report, || report.summary())?;
    ensure!(report.refused == 0, "the server refused {} of {} interviews", report.refused, report.streams);
    Ok(())
}
