//! Speech to text.

mod attempt;
mod candle;
mod coverage;
mod front;
mod hypothesis;
mod judge;
mod language;
mod seeded;
mod segment;
mod speakers;
#[cfg(test)]
mod tests;
mod timeline;
mod transcribe;
mod transcript;
mod upload;
mod whisper;
mod whisper_cpp;

pub use candle::CandleWhisper;
pub use front::{SEGMENT_BYTES, Settings, Speech, SpeechOptions};
pub use judge::compression_ratio;
pub use language::RunningLanguage;
pub use segment::{Rejected, Segment, Word};
pub use speakers::Speaker;
pub use timeline::{Timeline, joined};
pub use transcribe::Transcribed;
pub use transcript::Transcript;
pub use upload::Upload;
pub use whisper::language_name;
pub use whisper_cpp::WhisperCpp;

use crate::model::{Model, RoleDefinition};
use vivad_config::{Config, ModelEngine, ModelTable};
use vivad_store::Files;

pub(crate) const DEFINITION: RoleDefinition = RoleDefinition { read, seeded: seeded::files };

fn read(files: &Files, table: ModelTable, _: &Config) -> anyhow::Result<Box<dyn Model>> {
    Ok(match table.engine {
        ModelEngine::WhisperCpp => Box::new(WhisperCpp::read(files, table)?),
        _ => Box::new(CandleWhisper::read(files, table)?),
    })
}
