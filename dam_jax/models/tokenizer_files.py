"""A model's tokenizer, from tokenizer.json or else from the older files of its kind."""

import json
from typing import Any

import tokenizers
from etils import epath
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

from dam_jax.errors import InputError
from dam_jax.models.model_files import TOKENIZER, Files

_SETTINGS = "tokenizer_config.json"
_OLDER_FILES = {"bert": "vocab.txt", "t5": "spiece.model", "bart": "vocab.json", "gpt2": "vocab.json"}
_SENTINELS = 100  # T5's, unless the settings say otherwise


def read(files: Files, kind: str) -> Tokenizer:
    if whole := files.find(TOKENIZER):
        tokenizer = Tokenizer.from_str(whole.read_text())
    elif older := files.find(_OLDER_FILES[kind]):
        stated = files.find(_SETTINGS)
        settings = json.loads(stated.read_bytes()) if stated else {}
        if kind == "bert":
            tokenizer = _word_pieces(older, settings)
        elif kind == "t5":
            tokenizer = _sentence_pieces(older, settings)
        else:
            tokenizer = _byte_pairs(older, files.need("merges.txt"), settings, kind)
    else:
        raise InputError(f"the model {files.name} has neither {TOKENIZER} nor {_OLDER_FILES[kind]}")
    # A tokenizer file may ask for both, and would then cut text silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _word_pieces(path: epath.Path, settings: dict[str, Any]) -> Tokenizer:
    if (own := settings.get("tokenizer_class") or "BertTokenizer") not in ("BertTokenizer", "BertTokenizerFast"):
        raise ValueError(f"its {own} is not supported")
    pieces = path.read_text().removesuffix("\n").split("\n")
    built = tokenizers.BertWordPieceTokenizer(
        {piece.removesuffix("\r"): number for number, piece in enumerate(pieces)},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return Tokenizer.from_str(built.to_str())


def _sentence_pieces(path: epath.Path, settings: dict[str, Any]) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    stored = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    trained = stored.trainer_spec
    if trained.model_type != trained.UNIGRAM:
        raise ValueError(f"{path.name} is no unigram model")
    # The last token is the first sentinel.
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(settings.get("extra_ids", _SENTINELS)))]
    pieces = [(each.piece, each.score) for each in stored.pieces] + [(sentinel, 0.0) for sentinel in sentinels]
    tokenizer = Tokenizer(tokenizers.models.Unigram(pieces, trained.unk_id, trained.byte_fallback))
    if table := stored.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(table)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    end = pieces[trained.eos_id][0]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, trained.eos_id)])
    tokenizer.add_special_tokens([each.piece for each in stored.pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    tokenizer.add_special_tokens(sentinels)
    return tokenizer


def _byte_pairs(vocabulary: epath.Path, merges: epath.Path, settings: dict[str, Any], kind: str) -> Tokenizer:
    numbers = json.loads(vocabulary.read_bytes())
    pairs = [
        tuple(line.split())
        for line in merges.read_text().split("\n")
        if line.strip() and not line.startswith("#version")
    ]
    tokenizer = Tokenizer(tokenizers.models.BPE(numbers, pairs))
    adds_space = settings.get("add_prefix_space", False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(adds_space), decoders.ByteLevel()
    if kind == "bart":
        ends = ("</s>", numbers["</s>"]), ("<s>", numbers["<s>"])
        tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=adds_space)
        tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)])
    else:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
