//! Admits an interview, and puts its parts together.

use crate::{
    Admission, Checkpoint, Input, InterviewOptions, Report, answers::Answers, audio::Audio, demand::Permit,
    frames::FrameContext, hearing::Hearing, ledger::Ledger, listener::Listener, outbox::Outbox, replies::Replies,
    reporter::Reporter, turns::Turns,
};
use futures::Stream;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use tokio::sync::mpsc;
use vivad_roles::{Fronts, RunningLanguage, SEGMENT_BYTES, Settings, Speech, Vision};
use vivad_runtime::{Error, Result};

/// Segments and answers that may wait for the reporter.
const QUEUE: usize = 4;
/// The host memory that is kept for each interview's reply, whatever other calls take. It holds a prompt of 40 kB with
/// a source of 20 kB.
pub const REPLY_BYTES: usize = 4 << 20;
/// What one interview can hold: a reply, the queue's segments, one being sent, and the tail with its background.
pub const INTERVIEW_BYTES: usize = REPLY_BYTES + (QUEUE + 2) * SEGMENT_BYTES;

/// An interview that has been admitted.
pub struct Interview {
    fronts: Arc<Fronts>,
    admission: Arc<Admission>,
    speech: Arc<Speech>,
    vision: Option<Arc<Vision>>,
    options: InterviewOptions,
    settings: Settings,
    audio: Audio,
    ledger: Ledger,
    permit: Permit,
}

impl Interview {
    pub fn open(fronts: Arc<Fronts>, admission: Arc<Admission>, options: InterviewOptions) -> Result<Self> {
        let vision = admission.runtime.config.vision.as_ref().map(|_| fronts.get::<Vision>()).transpose()?;
        if options.find_face {
            fronts.get::<Vision>()?.check_finds_faces()?;
        }
        let speech = fronts.get::<Speech>()?;
        let settings = speech.settings(&options.speech)?;
        let no_frames = vision.as_ref().map(|vision| vision.empty_summary()).unwrap_or_default();
        if options.checkpoint.open_answer.ended.is_some() && !options.is_hands_free {
            return Err(Error::Invalid(
                "this `checkpoint` needs the `turn_detection` of the stream that gave it".into(),
            ));
        }
        let ledger = Ledger::new(options.checkpoint.clone(), no_frames)?;
        let audio = Audio::new(options.format, options.speech.mixing(), &options.checkpoint)?;
        Ok(Self {
            permit: admission.admit(&options)?,
            fronts,
            admission,
            speech,
            vision,
            options,
            settings,
            audio,
            ledger,
        })
    }

    /// The models that serve it.
    pub fn models(&self) -> (&Speech, Option<&Vision>) {
        (&self.speech, self.vision.as_deref())
    }

    /// The first checkpoint of a resumable stream.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.options.is_resumable.then(|| self.ledger.checkpoint())
    }

    /// Runs until `inputs` end or fail. All that was said before a failure is still delivered.
    pub async fn run(
        self,
        inputs: impl Stream<Item = Result<Input>> + Unpin,
        reports: mpsc::Sender<Report>,
    ) -> Result<()> {
        let Self { fronts, admission, speech, vision, options, settings, audio, ledger, permit } = self;
        let runtime = admission.runtime.clone();
        let (queue, queued) = mpsc::channel(QUEUE);
        let outbox =
            Outbox { sender: reports, ledger: Arc::new(Mutex::new(ledger)), is_resumable: options.is_resumable };
        let frame_context = FrameContext {
            vision,
            outbox: outbox.clone(),
            host_memory: runtime.host_memory.live(),
            with_embeddings: options.frame_embeddings,
            find_face: options.find_face,
            cost: runtime.scheduler().costs.crops,
        };
        let failure = Arc::<OnceLock<Error>>::default();
        let mut replies = Replies::new(fronts, admission.clone(), outbox.clone(), failure.clone());
        let first = &options.checkpoint.open_answer;
        let mut hearing = Hearing::new(speech.clone(), settings, permit.clone(), &options);
        hearing.needs_word_times = options.is_hands_free || (runtime.config.llm.is_some() && !options.without_replies);
        let reporter = Reporter {
            outbox: outbox.clone(),
            answer_index: first.index,
            ended: first.ended.as_ref().map(|ended| ended.transcript.clone()),
            language: RunningLanguage::new(speech),
            failure: failure.clone(),
            runtime,
        };
        let listener = Listener {
            answers: Answers::new(hearing, &options, frame_context, queue),
            turns: Turns::new(&options),
            replies: &mut replies,
            mixing: options.speech.mixing(),
            admission,
            outbox,
            audio,
        };
        let listening = async { Ok(listener.run(inputs).await) };
        let ended = tokio::try_join!(listening, reporter.run(queued));
        if failure.get().is_some() {
            replies.finish().await;
        }
        drop(permit);
        ended?.0
    }
}
