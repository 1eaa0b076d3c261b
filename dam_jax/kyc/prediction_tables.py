"""A table's rows with their predictions beside them."""

from collections.abc import Iterable, Sequence

from dam_jax.data import whole_rows
from dam_jax.data.whole_rows import Fields, Row
from dam_jax.kyc.tasks.interface import Prediction

_PREFIX = "predicted_"


def _columns(text: str, prediction: Prediction) -> Fields:
    """Each label's probability gets a column, and each entity its own text."""
    columns = {_PREFIX + name: value for name, value in prediction.items() if name != "probabilities"}
    if "entities" in prediction:
        columns[_PREFIX + "entities"] = [
            {"text": text[entity["start"] : entity["end"]]} | entity for entity in prediction["entities"]
        ]
    by_label = prediction.get("probabilities", {})
    return columns | {f"{_PREFIX}probability_{label}": value for label, value in by_label.items()}


def joined(rows: Sequence[Row], predictions: Iterable[Prediction]) -> list[Fields]:
    found = []
    for row, prediction in zip(rows, predictions, strict=True):
        columns = _columns(row.text, prediction)
        whole_rows.require_new_columns([row], columns)
        found.append(row.fields | columns)
    return found
