"""Writes a tiny seeded ViT classifier, with what transformers gives for a real face."""

import torch
from common import FIXTURES, data, rounded, save
from PIL import Image
from transformers import ViTConfig, ViTForImageClassification

FACE = (155, 50, 295, 190)
SIZE = 64


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=SIZE, num_labels=7, **sizes)).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "layernorm" in name and "weight" in name else 0, 0.1)
    model.half().save_pretrained(FIXTURES / "vit")
    save("vit/preprocessor_config.json", {"size": SIZE, "resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3})

    face = Image.open(data() / "images/face_astronaut.png").crop(FACE).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    pixels = torch.frombuffer(bytearray(face.tobytes()), dtype=torch.uint8).reshape(1, SIZE, SIZE, 3) / 127.5 - 1
    with torch.no_grad():
        logits = model.float()(pixels.permute(0, 3, 1, 2)).logits[0]
    save("expected/tiny_vit.json", rounded(logits.softmax(0)))


if __name__ == "__main__":
    main()
