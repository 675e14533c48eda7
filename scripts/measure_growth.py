"""Prints how the time grows at ten times the usual batch and recording length. `vivad bench` has that for context."""

import numpy as np
from common import data, samples
from serving import RATE, serve

CONFIG = """
speech = { model = "openai/whisper-tiny", language = "en" }
vision = { model = "google/vit-base-patch16-224" }
embedding = { model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2" }
"""

if __name__ == "__main__":
    speech, photo = samples(data() / "audio/en_jfk.flac"), data() / "images/face_astronaut.png"
    texts = [line.split("\t")[-1] for line in (data() / "text/korsts-test.tsv").read_text().splitlines()[1:1280:20]]
    with serve(CONFIG) as server:
        for times in [1, 10]:
            recording = server.recording("long", np.resize(speech, 60 * times * RATE))
            print(f"{times} min of speech: {server.milliseconds('transcribe', recording):.0f} ms")
            print(f"{8 * times} crops: {server.milliseconds('features', *[photo] * 8 * times):.0f} ms")
            print(f"{64 * times} sentences: {server.milliseconds('embed', '--', *texts * times):.0f} ms")
