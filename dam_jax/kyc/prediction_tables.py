"""A table's rows with their predictions beside them."""

import bisect
from collections.abc import Iterable, Sequence
from pathlib import Path

from dam_jax.data import whole_rows
from dam_jax.data.disk import spreadsheet_text
from dam_jax.data.whole_rows import Fields, Row
from dam_jax.kyc.tasks.interface import Prediction

_PREFIX = "predicted_"


def _columns(text: str, prediction: Prediction, is_escaped: bool) -> Fields:
    """Gives each label's probability a column, and each entity its text. Offsets count any escaping apostrophes."""
    columns = {_PREFIX + name: value for name, value in prediction.items() if name != "probabilities"}
    if "entities" in prediction:
        written = spreadsheet_text.kept_as_text_or_number(text) if is_escaped else text
        apostrophes = [at.start() for at in spreadsheet_text.FORMULA_START.finditer(text) if written != text]
        columns[_PREFIX + "entities"] = entities = []
        for entity in prediction["entities"]:
            start = entity["start"] + bisect.bisect_right(apostrophes, entity["start"])
            end = entity["end"] + bisect.bisect_left(apostrophes, entity["end"])
            entities.append({"text": written[start:end]} | entity | {"start": start, "end": end})
    by_label = prediction.get("probabilities", {})
    return columns | {f"{_PREFIX}probability_{label}": value for label, value in by_label.items()}


def joined(rows: Sequence[Row], predictions: Iterable[Prediction], out: Path) -> list[Fields]:
    table = []
    for row, prediction in zip(rows, predictions, strict=True):
        columns = _columns(row.text, prediction, whole_rows.escapes_formulas(out))
        whole_rows.require_new_columns([row], columns)
        table.append(row.fields | columns)
    return table
