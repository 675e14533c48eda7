//! The `cuda` build on the virtual T4 of `tests/virtual-t4`, which runs its real PTX. `.ci/virtual-t4` runs these tests
//! with the stand-in libraries in place, and fails on any finding. Those named `long` run only with `--long`.

mod faults;
mod kernels;
mod serving;
mod trial;

use crate::harness::*;
use serde_json::Value;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

/// A card with its own cache of the trial's verdicts, and its own settings.
struct Card {
    folder: TempDir,
    variables: Vec<(&'static str, PathBuf)>,
}

impl Card {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), variables: Vec::new() }
    }

    fn with(mut self, name: &'static str, value: impl Into<PathBuf>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// For a test that expects findings or reads the trace, which must not fail the run.
    fn with_own_log(self) -> Self {
        let log = self.path("findings");
        self.with("VT4_LOG", log)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn findings(&self) -> String {
        fs::read_to_string(self.path("findings")).unwrap_or_default()
    }

    fn vivad(&self) -> Command {
        let mut command = vivad();
        // Models stay where they are downloaded to.
        let home =
            std::env::var_os("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
        command.env("HF_HOME", std::env::var_os("HF_HOME").map_or(home.join("huggingface"), PathBuf::from));
        command.env("XDG_CACHE_HOME", self.folder.path()).env("VT4_INJECT", self.folder.path());
        command.envs(self.variables.iter().cloned());
        command
    }

    /// The JSON that a command prints, which must succeed.
    fn report(&self, arguments: &str) -> Value {
        let output = self.vivad().args(arguments.split(' ')).args(["--json", "--device=cuda"]).output().unwrap();
        let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{errors}\n{report}");
        serde_json::from_str(&report).unwrap()
    }

    /// Starts a server of `config`, whose last role is `last_role`. The trials run in full. The warm-up after them only
    /// takes memory and time, so its large matmuls are skimmed.
    async fn serve(&self, config: &str, last_role: &str) -> Server {
        let folder = config_folder(config);
        let log = folder.path().join("log");
        let hurry = async {
            let has_chosen = |log: String| {
                log.contains(&format!("the {last_role} kernels"))
                    || log.contains(&format!("the {last_role} model fell"))
            };
            until(async || fs::read_to_string(&log).is_ok_and(has_chosen)).await;
            fs::write(self.path("hurry"), "").unwrap();
        };
        let (server, ()) = tokio::join!(Server::start_with(self.vivad(), folder), hurry);
        fs::remove_file(self.path("hurry")).unwrap();
        server
    }

    /// What a server that must not start says.
    fn refusal(&self, config: &str) -> String {
        let folder = config_folder(config);
        let mut command = self.vivad();
        command.args(["serve", "--grpc", "127.0.0.1:0"]).current_dir(&folder);
        let errors = folder.path().join("errors");
        let mut server = command.stderr(fs::File::create(&errors).unwrap()).spawn().unwrap();
        while server.try_wait().unwrap().is_none() && !read(&errors).contains("is ready after") {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        server.kill().ok();
        assert_eq!(server.wait().unwrap().code(), Some(1), "{}", read(&errors));
        read(&errors)
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

fn on_cuda(config: &str) -> String {
    format!("device.kind = 'cuda'\n{config}")
}

fn config_folder(config: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("models.toml"), on_cuda(config)).unwrap();
    folder
}

/// A tiny Qwen3 in Q4_K_M.
fn gguf(more: &str) -> String {
    format!("{}context = 512\n{more}\n", table("llm", "qwen3/model.gguf"))
}
