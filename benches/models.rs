//! `cargo bench` is `vivad bench`. Options follow `--`.

fn main() -> std::process::ExitCode {
    let options = std::env::args_os().skip(1).filter(|option| option != "--bench");
    vivad_cli::main(["vivad".into(), "bench".into()].into_iter().chain(options))
}
