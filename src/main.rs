fn main() -> std::process::ExitCode {
    vivad_cli::main(std::env::args_os())
}
