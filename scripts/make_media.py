"""Writes one phrase and one picture in many formats, with what ffmpeg, Pillow and transformers read from them.

Needs espeak-ng and ffmpeg.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import FIXTURES, ffmpeg, rounded, samples, save
from PIL import Image, ImageDraw, ImageOps
from transformers import WhisperFeatureExtractor

AUDIO = FIXTURES / "audio"
IMAGES = FIXTURES / "images"

FILES = {
    "u8.wav": "-c:a pcm_u8 -ar 11025",
    "s24_stereo.wav": "-c:a pcm_s24le -ar 22050 -ac 2",
    "f32.wav": "-c:a pcm_f32le",
    "mulaw.wav": "-c:a pcm_mulaw -ar 8000",
    "96k.flac": "-ar 96000 -sample_fmt s16",
    "one_silent_channel.flac": "-af pan=stereo|c0=0*c0|c1=c0 -ar 44100 -sample_fmt s16",
    "tagged.mp3": "-ar 44100 -b:a 64k -metadata title=제목",
    "vorbis.ogg": "-c:a libvorbis -ar 32000",
    "opus.ogg": "-c:a libopus -ac 2",
    "index_last.m4a": "-c:a aac -ar 44100",
    "index_first.m4a": "-c:a aac -ar 48000 -movflags faststart",
}
WITH_PICTURE = {
    "cover.mp3": "-map 0 -map 1 -c:v mjpeg -disposition:v attached_pic",
    "video.webm": "-map 1 -map 0 -c:v libvpx -c:a libopus",
    "video.mp4": "-map 1 -map 0 -c:v mpeg4 -c:a aac",
}
# Written to a pipe, so their lengths are unknown, as a browser leaves them.
PIPED = {
    "live.wav": "-f wav",
    "live.webm": "-c:a libopus -live 1 -cluster_time_limit 200 -f webm",
    "live_aac.mp4": "-c:a aac -ar 48000 -movflags empty_moov+default_base_moof -frag_duration 200000 -f mp4",
    "live_opus.mp4": "-c:a libopus -movflags empty_moov+default_base_moof -frag_duration 200000 -f mp4",
}


def picture() -> Image.Image:
    image = Image.new("RGB", (96, 64), "#3070b0")
    draw = ImageDraw.Draw(image)
    draw.ellipse((6, 4, 50, 40), fill="#f0c040")
    draw.rectangle((60, 36, 90, 60), fill="#b03030")
    return image


def write_audio() -> None:
    phrase = AUDIO / "phrase.wav"
    spoken = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", "Good morning."])
    ffmpeg("-i", "-", "-ar", "16000", "-bitexact", phrase, stdin=spoken)
    with tempfile.TemporaryDirectory() as folder:
        cover = Path(folder) / "cover.png"
        picture().save(cover)
        for name, options in FILES.items():
            ffmpeg("-i", phrase, *options.split(), AUDIO / name)
        for name, options in WITH_PICTURE.items():
            ffmpeg("-i", phrase, "-i", cover, *options.split(), AUDIO / name)
    for name, options in PIPED.items():
        (AUDIO / name).write_bytes(ffmpeg("-i", phrase, *options.split(), "-"))
    ffmpeg(
        "-f", "lavfi", "-i", "anullsrc=r=4000:cl=mono", "-t", "10800", "-frame_size", "4608", FIXTURES / "3_hours.flac"
    )

    def frames(bins: int) -> Any:
        features = WhisperFeatureExtractor(feature_size=bins)(samples(phrase), sampling_rate=16000)
        return rounded(features.input_features[0].T[[0, 20, 55, 2999]])

    save("expected/mel.json", {bins: frames(bins) for bins in (80, 128)})


def write_faults() -> None:
    """A browser's recording with no packets for 10 s, and a covered camera: a dim glow under a sensor's noise."""
    late = "setts=ts='TS+if(gte(N,25),10/TB,0)'"
    options = ["-c:a", "copy", "-bsf:a", late, "-live", "1", "-f", "webm", "-"]
    (FIXTURES / "10_s_gap.webm").write_bytes(ffmpeg("-i", AUDIO / "live.webm", *options))
    glow = np.linspace(0, 1, 96)[:, None, None] * [40, 8, 5] + np.random.default_rng(1).normal(12, 3, (96, 96, 3))
    Image.fromarray(glow.clip(0, 255).astype(np.uint8)).save(FIXTURES / "covered.jpg")


def write_images() -> None:
    image = picture()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.save(IMAGES / f"orientation_{orientation}.jpg", exif=exif, quality=90)
    image.save(IMAGES / "turned.webp", exif=exif, lossless=True)
    image.save(IMAGES / "progressive.jpg", progressive=True, quality=90)
    image.convert("CMYK").save(IMAGES / "cmyk.jpg", quality=90)
    image.convert("L").save(IMAGES / "grey.jpg", quality=90)
    image.convert("P").save(IMAGES / "palette.png", transparency=0)
    image.save(IMAGES / "lossy.webp")
    image.resize((1, 1)).save(IMAGES / "one_pixel.png")
    Image.fromarray(np.asarray(image.convert("L"), dtype=np.uint16) * 257).save(IMAGES / "16_bit.png")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save(IMAGES / "transparent.png")

    def seen(path: Path) -> list[int]:
        upright = ImageOps.exif_transpose(Image.open(path))
        if upright.mode == "I;16":
            upright = Image.fromarray((np.asarray(upright) // 257).astype(np.uint8))
        flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        small = flat.convert("RGB").resize((12, 12), Image.Resampling.BILINEAR)
        return [int(value) for value in np.asarray(small).transpose(2, 0, 1).flatten()]

    save("expected/images.json", {path.name: seen(path) for path in sorted(IMAGES.iterdir())})


if __name__ == "__main__":
    AUDIO.mkdir(parents=True, exist_ok=True)
    IMAGES.mkdir(parents=True, exist_ok=True)
    write_audio()
    write_faults()
    write_images()
