"""Checkpoints of the t4 profile's encoders with seeded weights, which vivad and its peers both read."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors


def saved(architecture: Any, config: Any, folder: Path) -> Any:
    """A model on the card in f16, which is also written to the folder."""
    torch.manual_seed(1)
    with torch.device("cuda"):
        model = architecture(config).half().eval()
    model.save_pretrained(folder)
    return model


def whisper(folder: Path) -> Any:
    """whisper-large-v3-turbo's shapes."""
    config = hf.WhisperConfig(
        vocab_size=51_866,
        num_mel_bins=128,
        d_model=1280,
        encoder_layers=32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        decoder_layers=4,
        decoder_attention_heads=20,
        decoder_ffn_dim=5120,
    )
    return saved(hf.WhisperForConditionalGeneration, config, folder)


def vit(folder: Path) -> Any:
    """ViT-B/16, with seven expressions."""
    return saved(hf.ViTForImageClassification, hf.ViTConfig(num_labels=7), folder)


def embedder(folder: Path) -> Path:
    """ko-sroberta's shapes. Its words are w0, w1 and so on."""
    torch.manual_seed(1)
    hf.RobertaModel(hf.RobertaConfig(vocab_size=32_000, max_position_embeddings=514)).save_pretrained(folder)
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(f"w{number}" for number in range(1000))]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=128).save_pretrained(
        folder
    )
    return folder
