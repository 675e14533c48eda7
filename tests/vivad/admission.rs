//! The server's refusal of interviews that its device could not keep up with.

use crate::{harness::*, interviews::*, replies::reply};
use tonic::{Code, Status};
use tonic_types::StatusExt;
use vivad_proto::stream_interview_request::{Event, Start};

const MOST: usize = 400;

/// Opens interviews, each of which sends `events`, until one is refused.
async fn fill(server: &Server, start: Start, events: Vec<Event>) -> (Vec<Open>, Status) {
    let mut admitted = Vec::new();
    loop {
        match Open::new(server, start.clone()).await {
            Ok(mut open) => {
                if !events.is_empty() {
                    open.send(events.clone()).await;
                    open.answer().await;
                }
                admitted.push(open);
            }
            Err(refusal) => return (admitted, refusal),
        }
    }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn measured_costs_bound_admission_and_replies_count_too() {
    // With so small a speech model, an interview's replies cost several times its speech.
    let server = Server::start(&format!("server.max_interviews = {MOST}\n{WHISPER_TINY}\n{SMOLLM2}")).await;
    let mut counts = Vec::new();
    for (start, events, work) in [
        (Start { without_replies: true, ..start() }, Vec::new(), "the speech of"),
        (start(), [reply(ask("Hello", 4), ""), end("")].concat(), "the speech and replies of"),
        // These all open before the first of them has asked for a reply.
        (start(), Vec::new(), "the speech and replies of"),
    ] {
        until(async || server.status().await.open_interviews == 0).await;
        let (admitted, refusal) = fill(&server, start, events).await;
        assert!(refusal.code() == Code::ResourceExhausted && refusal.message().contains(work), "{refusal}");
        assert!(refusal.get_details_retry_info().is_some());
        assert_eq!(server.status().await.open_interviews as usize, admitted.len());
        counts.push(admitted.len());
    }
    assert!(0 < counts[1] && counts[1] < counts[0] && counts[2] < counts[0] && counts[0] < MOST, "{counts:?}");
}
