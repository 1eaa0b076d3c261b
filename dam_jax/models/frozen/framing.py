"""The special tokens that an encoder's tokenizer adds around every text, including the prefix that E5 expects."""

import re
from typing import NamedTuple

from tokenizers import Tokenizer, processors

from dam_jax.models import pretrained
from dam_jax.models.pretrained import Pretrained
from dam_jax.models.weights import model_files

# E5's model card asks for this prefix when the states are used as features. The instruction-tuned E5s have none.
_E5_PREFIX = "query:"
_E5 = re.compile(r"(?:^|[/_-])e5-(?:small|base|large)(?:-v2|-unsupervised)?(?:/snapshots/\w+)?/?$", re.IGNORECASE)


class Frame(NamedTuple):
    opening: list[int]  # [CLS], and any prefix
    closing: list[int]  # [SEP]


def frame_of(tokenizer: Tokenizer) -> Frame:
    probe = tokenizer.encode("a")
    content = [index for index, text in enumerate(probe.sequence_ids) if text is not None]
    return (
        Frame(probe.ids[: content[0]], probe.ids[content[-1] + 1 :]) if content else Frame(probe.ids[:1], probe.ids[1:])
    )


def with_its_prefix(model: Pretrained, name: str) -> Pretrained:
    """Builds E5's prefix into its tokenizer, so that a stored or exported head gets the same input as in training."""
    opening, closing = frame_of(model.tokenizer)
    if len(opening) > 1 or not _is_e5(name):
        return model
    tokenizer = Tokenizer.from_str(model.tokenizer.to_str())
    ends = {"opening": opening + tokenizer.encode(_E5_PREFIX, add_special_tokens=False).ids, "closing": closing}
    tokenizer.post_processor = processors.TemplateProcessing(
        single="opening $A closing",
        pair="opening $A closing $B closing",
        special_tokens=[
            {"id": end, "ids": ids, "tokens": list(map(tokenizer.id_to_token, ids))} for end, ids in ends.items()
        ],
    )
    return model._replace(tokenizer=tokenizer)


def _is_e5(name: str) -> bool:
    """Also checks `_name_or_path` in config.json, which survives when the model is copied to another folder."""
    if pretrained.is_built_in(name):
        return False
    return any(_E5.search(str(each)) for each in (name, model_files.at(name).config().get("_name_or_path")))
