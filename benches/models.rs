//! `cargo bench` is `vivad bench`, held to the limits beside this file. Options follow `--`.

fn main() -> std::process::ExitCode {
    let first = ["vivad", "bench", "--limits", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/limits.toml")];
    let options = std::env::args_os().skip(1).filter(|option| option != "--bench");
    vivad_cli::main(first.into_iter().map(Into::into).chain(options))
}
