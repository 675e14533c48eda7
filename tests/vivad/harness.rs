use crate::fixtures::fixture;
use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};
use tempfile::TempDir;
use tonic::{Code, Status, transport::Channel};
use vivad_engine::{Config, Engine, Profile, Shapes};
use vivad_proto::{generate_request::Constraint, *};

pub const SMOLLM2: &str = "[llm]\nmodel = 'HuggingFaceTB/SmolLM2-135M-Instruct'";
pub const WHISPER_TINY: &str = "[speech]\nmodel = 'openai/whisper-tiny'\nlanguage = 'en'";

pub fn vivad() -> Command {
    Command::new(env!("CARGO_BIN_EXE_vivad"))
}

pub fn table(role: &str, model: &str) -> String {
    format!("[{role}]\nmodel = {:?}\n", fixture(model))
}

/// Waits for something that should come at once. The patience covers a first download.
pub async fn until(mut done: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !done().await {
        assert!(start.elapsed() < Duration::from_secs(900), "it never happened");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub struct Server {
    pub address: String,
    pub channel: Channel,
    pub folder: TempDir,
    /// Of a server in this process.
    pub engine: Option<Arc<Engine>>,
    process: Option<Child>,
}

impl Server {
    /// `vivad serve` in a process of its own.
    pub async fn start(config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("models.toml"), config).unwrap();
        Self::start_in(folder).await
    }

    pub async fn start_in(folder: TempDir) -> Self {
        Self::start_with(vivad(), folder).await
    }

    pub async fn start_with(mut command: Command, folder: TempDir) -> Self {
        let log = folder.path().join("log");
        command.args(["serve", "--grpc", "127.0.0.1:0"]).current_dir(&folder).stdout(Stdio::null());
        let mut process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut address = None;
        until(async || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(process.try_wait().unwrap().is_none(), "{log}");
            address = log
                .split_once("listening on ")
                .and_then(|found| found.1.split_once(','))
                .map(|found| found.0.to_owned());
            address.is_some()
        })
        .await;
        Self::connect(address.unwrap(), folder, Some(process)).await
    }

    /// All four roles with tiny seeded weights, in this process.
    pub async fn tiny(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config { synthetic: Some(Shapes::Tiny), ..Profile::Small.config() };
        config.server = config.server.private();
        change(&mut config);
        let engine = Engine::new(config, Arc::new(|_, _, _| ())).unwrap();
        let server = vivad_server::Server::bind(engine.clone(), Default::default()).await.unwrap();
        let address = server.address().unwrap().to_string();
        tokio::spawn(async { server.run().await.unwrap() });
        let mut this = Self::connect(address, TempDir::new().unwrap(), None).await;
        this.engine = Some(engine);
        this
    }

    async fn connect(address: String, folder: TempDir, process: Option<Child>) -> Self {
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
        let server = Self { address, channel, folder, engine: None, process };
        until(async || server.status().await.models.iter().all(|model| model.ready)).await;
        server
    }

    pub fn client(&self) -> Inference {
        clients(self.channel.clone(), Bearer::default()).0
    }

    pub fn admin(&self) -> Admin {
        clients(self.channel.clone(), Bearer::default()).1
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub async fn status(&self) -> GetStatusResponse {
        self.admin()
            .get_status(GetStatusRequest {})
            .await
            .unwrap_or_else(|error| panic!("{error}\n{}", self.log()))
            .into_inner()
    }

    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Status> {
        Ok(self.client().generate(request).await?.into_inner())
    }

    pub async fn embed(
        &self,
        texts: &[&str],
        overflow: embed_request::Overflow,
    ) -> Result<Vec<embed_response::Embedding>, Status> {
        let request = EmbedRequest {
            texts: texts.iter().map(|&text| text.into()).collect(),
            overflow: overflow.into(),
            ..Default::default()
        };
        Ok(self.client().embed(request).await?.into_inner().embeddings)
    }

    pub async fn transcribe(&self, samples: &[f32], options: SpeechOptions) -> Transcript {
        let request = TranscribeRequest {
            audio: crate::fixtures::f32le(samples),
            format: Some(float_pcm()),
            options: Some(options),
        };
        self.client().transcribe(request).await.unwrap().into_inner().transcript.unwrap()
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.as_ref().unwrap().id())).unwrap();
        1024 * status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
    }

    pub fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process.as_ref().unwrap().id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub async fn exit(&mut self) -> ExitStatus {
        let process = self.process.as_mut().unwrap();
        until(async || process.try_wait().unwrap().is_some()).await;
        process.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill().ok();
            process.wait().ok();
        }
    }
}

pub fn float_pcm() -> AudioFormat {
    AudioFormat { encoding: audio_format::Encoding::PcmF32le.into(), ..Default::default() }
}

pub fn message(role: &str, content: &str) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.into(), ..Default::default() }
}

/// A greedy request.
pub fn ask(prompt: &str, max_tokens: u32) -> GenerateRequest {
    let sampling = Some(Sampling { temperature: Some(0.0), ..Default::default() });
    GenerateRequest { messages: vec![message("user", prompt)], max_tokens, sampling, ..Default::default() }
}

pub fn sampled(seed: u64, max_tokens: u32) -> GenerateRequest {
    let sampling =
        Sampling { temperature: Some(1.0), top_p: Some(1.0), top_k: Some(0), seed: Some(seed), ..Default::default() };
    GenerateRequest { sampling: Some(sampling), ..ask("Reply with a short JSON example.", max_tokens) }
}

pub fn with_schema(schema: impl ToString, request: GenerateRequest) -> GenerateRequest {
    GenerateRequest { constraint: Some(Constraint::JsonSchema(schema.to_string())), ..request }
}

/// A request that runs for exactly this many tokens.
pub fn endless(max_tokens: u32) -> GenerateRequest {
    GenerateRequest { constraint: Some(Constraint::Regex("[a-z ]{1000000}".into())), ..ask("Go on.", max_tokens) }
}

#[track_caller]
pub fn refused<T>(result: Result<T, Status>, code: Code, words: &[&str]) {
    let status = result.err().unwrap_or_else(|| panic!("it was not refused for {words:?}"));
    assert!(
        status.code() == code && words.iter().all(|word| status.message().contains(word)),
        "{status:?} lacks {words:?}"
    );
}
