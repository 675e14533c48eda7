//! Arguments, terminal output and progress bars. Results go to standard output, and all else to standard error.
//!
//! It may depend on any other vivad crate.

mod arguments;
mod commands;
mod connection;
mod live;
mod local;
mod logging;
mod options;
mod terminal;

use arguments::{Arguments, Command};
use clap::Parser;
use commands::{bench, clients, demo, doctor, eval, interview, plan, serve, trial};
use std::{ffi::OsString, io, process::ExitCode};

pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let Arguments { command, json } = Arguments::parse_from(arguments);
    logging::start(if let Command::Serve(serve) = &command { Some(&serve.log) } else { None });
    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(run(command, terminal::Output { json }));
        // A download or a load may still be running.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let status = error.downcast_ref::<tonic::Status>().map(connection::explain);
            eprintln!("error: {}", status.unwrap_or_else(|| format!("{error:#}")).trim_end());
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, output: terminal::Output) -> anyhow::Result<()> {
    match command {
        Command::Demo(arguments) => demo::run(arguments, output).await,
        Command::Serve(arguments) => serve::serve(arguments).await,
        Command::Init { profile } => terminal::print(profile.text()),
        Command::Pull { source } => serve::pull(source.config()?, output).await,
        Command::Plan(arguments) => plan::run(arguments, output).await,
        Command::Doctor(arguments) => doctor::run(arguments, output),
        Command::Trial { request } => trial::run(&request),
        Command::Bench(arguments) => bench::run(arguments, output).await,
        Command::Transcribe(arguments) => clients::transcribe(arguments, output).await,
        Command::Features(arguments) => clients::features(arguments, output).await,
        Command::Embed(arguments) => clients::embed(arguments, output).await,
        Command::Generate(arguments) => clients::generate(arguments, output).await,
        Command::Interview(arguments) => interview::run(arguments, output).await,
        Command::Eval(command) => eval::run(command, output).await,
        Command::Status { server } => clients::status(server, output).await,
        Command::Reload { server } => clients::reload(server, output).await,
    }
}
