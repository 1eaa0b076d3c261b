"""A model's tokenizer, from tokenizer.json or else from the older files of its kind."""

import json
from typing import Any

import tokenizers
from etils import epath
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

from dam_jax.errors import InputError
from dam_jax.models.weights.model_files import TOKENIZER, Files

_SETTINGS = "tokenizer_config.json"
_SENTINELS = 100  # T5's, unless the settings say otherwise


def read(files: Files, kind: str) -> Tokenizer:
    older_file, build = _OLDER_FORMS.get(kind, ("", _byte_pairs))
    if whole := files.find(TOKENIZER) if older_file else files.need(TOKENIZER):
        tokenizer = Tokenizer.from_str(whole.read_text())
    elif older := files.find(older_file):
        stated = files.find(_SETTINGS)
        tokenizer = build(older, json.loads(stated.read_bytes()) if stated else {}, files)
    else:
        raise InputError(f"the model {files.name} has neither {TOKENIZER} nor {older_file}")
    # A tokenizer file may ask for both, and would then cut text silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _word_pieces(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    own = settings.get("tokenizer_class") or "BertTokenizer"
    if own.removesuffix("Fast") not in ("BertTokenizer", "DistilBertTokenizer"):
        raise ValueError(f"its {own} is not supported")
    pieces = path.read_text().removesuffix("\n").split("\n")
    built = tokenizers.BertWordPieceTokenizer(
        {piece.removesuffix("\r"): number for number, piece in enumerate(pieces)},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return Tokenizer.from_str(built.to_str())


def _unigram_model(path: epath.Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    stored = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if stored.trainer_spec.model_type != stored.trainer_spec.UNIGRAM:
        raise ValueError(f"{path.name} is no unigram model")
    return stored


def _unigram_tokenizer(stored: Any, pieces: list[tuple[str, float]], unknown: int) -> Tokenizer:
    tokenizer = Tokenizer(tokenizers.models.Unigram(pieces, unknown, stored.trainer_spec.byte_fallback))
    if table := stored.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _sentence_pieces(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    stored = _unigram_model(path)
    trained = stored.trainer_spec
    # The last token is the first sentinel.
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(settings.get("extra_ids", _SENTINELS)))]
    pieces = [(each.piece, each.score) for each in stored.pieces] + [(sentinel, 0.0) for sentinel in sentinels]
    tokenizer = _unigram_tokenizer(stored, pieces, trained.unk_id)
    end = pieces[trained.eos_id][0]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, trained.eos_id)])
    tokenizer.add_special_tokens([each.piece for each in stored.pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    tokenizer.add_special_tokens(sentinels)
    return tokenizer


def _xlm_pieces(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    """XLM-RoBERTa has four special tokens in place of the file's first three."""
    stored, opening = _unigram_model(path), ["<s>", "<pad>", "</s>", "<unk>"]
    ordinary = [(each.piece, each.score) for each in stored.pieces[3:]]
    pieces = [*((token, 0.0) for token in opening), *ordinary, ("<mask>", 0.0)]
    tokenizer = _unigram_tokenizer(stored, pieces, opening.index("<unk>"))
    ends = [(token, opening.index(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    tokenizer.add_special_tokens([*opening, "<mask>"])
    return tokenizer


def _byte_pairs(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    merges = files.need("merges.txt").read_text().split("\n")
    pairs = [tuple(line.split()) for line in merges if line.strip() and not line.startswith("#version")]
    tokenizer = Tokenizer(tokenizers.models.BPE(json.loads(path.read_bytes()), pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _gpt2_pairs(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    tokenizer = _byte_pairs(path, settings, files)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def _bart_pairs(path: epath.Path, settings: dict[str, Any], files: Files) -> Tokenizer:
    tokenizer = _byte_pairs(path, settings, files)
    known = tokenizer.get_vocab()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", known["</s>"]), ("<s>", known["<s>"]))
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)])
    return tokenizer


# By config.json's model_type: the file that stands for tokenizer.json, and what reads it.
_OLDER_FORMS = {
    "bert": ("vocab.txt", _word_pieces),
    "distilbert": ("vocab.txt", _word_pieces),
    "roberta": ("vocab.json", _bart_pairs),
    "xlm-roberta": ("sentencepiece.bpe.model", _xlm_pieces),
    "t5": ("spiece.model", _sentence_pieces),
    "bart": ("vocab.json", _bart_pairs),
    "gpt2": ("vocab.json", _gpt2_pairs),
}
