"""Writes a tiny seeded RoBERTa in ko-sroberta's layout, with its vectors by sentence-transformers."""

import torch
from common import FIXTURES, rounded, save
from sentence_transformers import SentenceTransformer
from transformers import BertTokenizer, RobertaConfig, RobertaModel

TEXTS = ["저는 백엔드 개발자입니다.", "Rust 3년", "", "결제 시스템을 만들었습니다. " * 30]


def main() -> None:
    torch.manual_seed(0)
    folder, letters = FIXTURES / "roberta", sorted(set("".join(TEXTS)) - {" "})
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "개발자", "##니다", *letters, *(f"##{c}" for c in letters)]
    BertTokenizer({piece: i for i, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = RobertaConfig(vocab_size=len(pieces), max_position_embeddings=130, type_vocab_size=1, **sizes)
    model = RobertaModel(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "LayerNorm.weight" in name else 0, 0.15)
    config.save_pretrained(folder)
    weights = model.state_dict()
    weights["embeddings.position_ids"] = torch.arange(130).expand((1, -1))
    torch.save(weights, folder / "pytorch_model.bin")

    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    save("roberta/modules.json", listed)
    save("roberta/1_Pooling/config.json", {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True})
    save("roberta/sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": False})
    vectors = SentenceTransformer(str(folder)).encode(TEXTS)
    save("expected/roberta.json", dict(zip(TEXTS, rounded(vectors), strict=True)))


if __name__ == "__main__":
    main()
