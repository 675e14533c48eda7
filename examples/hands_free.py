"""An interview with no button. It reads 16 kHz mono PCM from standard input, and ends when a question gets no answer.

Pipe a microphone into it: `arecord -q -t raw -f S16_LE -r 16000 | python examples/hands_free.py`.
"""

import argparse
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import vivad

INSTRUCTIONS = "You are a job interviewer. Ask one short follow-up question."
FIRST_QUESTION = "Tell me about your work."
PIECE_BYTES, PIECE_S = 1600, 0.05


class Voice:
    """Stands in for your speech synthesizer. Neither method may wait for the speech to end."""

    def say(self, text: str, on_end: Callable[[], None]) -> None:
        """Starts to speak, and calls `on_end` when it has finished or been stopped."""
        print(text, file=sys.stderr)
        on_end()

    def stop(self) -> None:
        """Stops speaking, if it is."""


class Backend:
    def __init__(self, live: vivad.Interview, voice: Voice) -> None:
        self.live, self.voice = live, voice
        self.questions: list[str] = []  # a question's id is its place here
        self.turns: dict[int, tuple[str, str]] = {}  # each answer, after its question
        self.ask(FIRST_QUESTION)

    def ask(self, question: str) -> None:
        chat: list[vivad.Message] = [{"role": "system", "content": INSTRUCTIONS}]
        for asked, answer in [*self.turns.values(), (question, "")]:
            chat += [{"role": "assistant", "content": asked}, {"role": "user", "content": answer}]
        self.live.reply(chat, max_tokens=60)  # vivad fills in the last answer
        self.live.put_question(str(len(self.questions)), aloud=True)
        self.questions.append(question)
        self.voice.say(question, on_end=self.live.end_question)

    def handle(self, event: object) -> None:
        match event:
            case vivad.SpeechStarted() | vivad.Reopened():
                self.voice.stop()
            case vivad.Answer(answer_index=index, id=id, transcript=transcript) if transcript.text:
                # An answer that reopened comes again, whole, under the same index.
                self.turns[index] = self.questions[int(id)], transcript.text
            case vivad.ReplyDone(result=result):
                self.ask(result.text)
            case vivad.ReplyFailed(error=error):
                raise error


def listen(live: vivad.Interview) -> None:
    """Sends the input, and then silence, until the interview is over."""
    with suppress(ValueError, vivad.VivadError):
        while piece := os.read(sys.stdin.fileno(), PIECE_BYTES):
            live.send_audio(piece)
        while True:
            live.send_audio(bytes(PIECE_BYTES))
            time.sleep(PIECE_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--no-speech-ms", type=int, help="how long a question may go unanswered")
    arguments = parser.parse_args()
    waits = vivad.TurnDetection(no_speech_ms=arguments.no_speech_ms)
    with vivad.Client(arguments.server) as client, client.interview(sample_rate=16000, turn_detection=waits) as live:
        backend = Backend(live, Voice())
        threading.Thread(target=listen, args=[live], daemon=True).start()
        for event in live:
            if isinstance(event, vivad.NoSpeech):
                break
            backend.handle(event)
    for question, answer in backend.turns.values():
        print(json.dumps({"question": question, "answer": answer}, ensure_ascii=False))


if __name__ == "__main__":
    main()
