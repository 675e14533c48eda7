"""Makes the demo's built-in recording and picture. Needs espeak-ng and ffmpeg."""

import subprocess
from pathlib import Path

from PIL import Image, ImageDraw

SAMPLES = Path(__file__).parent.parent / "crates/cli/samples"
ANSWER = "I worked as a backend developer for three years, and I built a payment system."


def main() -> None:
    wav = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", ANSWER])
    encode = ["ffmpeg", "-v", "error", "-y", "-i", "-", "-b:a", "24k", "-bitexact", str(SAMPLES / "answer.opus")]
    subprocess.run(encode, input=wav, check=True)

    face = Image.new("RGB", (224, 224), "#dfe7ee")
    draw = ImageDraw.Draw(face)
    draw.ellipse((36, 20, 188, 204), fill="#e9c4a0")
    draw.chord((32, 12, 192, 140), 180, 360, fill="#33281f")
    for x in (82, 142):
        draw.ellipse((x - 8, 98, x + 8, 114), fill="#33281f")
    draw.arc((78, 124, 146, 174), 25, 155, fill="#9c4a44", width=5)
    face.save(SAMPLES / "face.jpg", quality=85)


if __name__ == "__main__":
    main()
