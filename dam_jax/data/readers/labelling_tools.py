"""Reads rows that are dictionaries, including the exports of Prodigy, doccano and Label Studio.

Each tool is recognised by keys that it always writes. Its row is reduced to the text and one annotation, or is counted
as skipped if it has none.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dam_jax.data.rows.cells import Cells, DictReader
from dam_jax.data.rows.columns import Columns, NoSuchColumn
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

Row = Mapping[Any, Any]

_PRODIGY_KEYS = frozenset(("_input_hash", "_task_hash", "_view_id", "_session_id", "accept", "spans", "label"))
_DOCCANO_KEYS = frozenset(("Comments", "relations", "annotation_approver"))
_STUDIO_KEYS = frozenset(("annotation_id", "annotator"))  # in JSON-MIN and CSV: one row for each annotation
_STUDIO_METADATA = _STUDIO_KEYS | {"id", "created_at", "updated_at", "lead_time", "agreement"}


class _Task(NamedTuple):
    """One text with its annotations."""

    tool: str
    data: Row  # the input columns, one of which is the text
    answers: Sequence[Row]  # for each annotator, the answers by question
    skipped: str = ""  # how the task is reported if it has no answer


def is_export(header: Collection[str]) -> bool:
    """Whether a table's header is a labelling tool's. Its rows must then go through `from_table`."""
    return _STUDIO_KEYS.issubset(header) or {"id", "text", "label", "Comments"}.issubset(header)


def from_table(header: Sequence[str], row: Sequence[str], columns: Columns) -> Row:
    """Label Studio writes spans and lists as JSON in a cell, and doccano joins labels with #."""
    texts = {header[column] for column in columns.matches("text", header)}
    found: dict[str, Any] = dict(zip(header, row))
    for name, cell in found.items():
        if name == "label" and "Comments" in header:
            found[name] = re.split(r"(?<=\w)#(?=\w)", cell) if cell else []
        elif name not in texts and cell.startswith(('[{"', '{"choices"')):
            try:
                found[name] = json.loads(cell)
            except (ValueError, RecursionError):
                continue
    return {name: value for name, value in found.items() if value != "" or name in _STUDIO_KEYS | _DOCCANO_KEYS | texts}


def cells(rows: Iterable[tuple[str, Row]], context: Reading, name: object) -> Iterator[Cells]:
    """Picks the cells from each dictionary. Each of the `rows` comes with its place, such as "line 7"."""
    keys, reader = DictReader(context, name), _TaskReader(context, name)
    for _, group in itertools.groupby(rows, lambda each: _studio_task_of(each[1], context)):
        (place, row), *others = group
        try:
            task = _task(row, [other for _, other in others], context.columns)
            found = _plain(keys, place, row) if task is None else reader.cells(place, row, task)
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{name}, {place}: looks like a labelling tool's export, but is not: {error!r}") from None
        if found:
            yield found
    reader.finish()


def _plain(keys: DictReader, place: str, row: Row) -> Cells:
    """Reads an ordinary row, or one of doccano's, whose offsets are UTF-16 and whose text used to be called `data`."""
    if "data" in row and "text" not in row and "id" in row and isinstance(row["data"], str):
        found = keys.cells(place, row if keys.has_text_column(row) else {**row, "text": row["data"]})
        return found._replace(utf16_offsets=True, fields=found.fields and dict(row))
    found = keys.cells(place, row)
    return found if _DOCCANO_KEYS.isdisjoint(row) else found._replace(utf16_offsets=True)


def _studio_task_of(row: Row, context: Reading) -> object:
    """Returns a key that is equal only for rows that annotate the same Label Studio task."""
    return row["id"] if not context.keeps_fields and "id" in row and _STUDIO_KEYS.issubset(row) else object()


def _task(row: Row, same_task: Sequence[Row], columns: Columns) -> _Task | None:
    if isinstance(row.get("data"), Mapping) and ("annotations" in row or "completions" in row):
        return _studio(row)
    if _STUDIO_KEYS.issubset(row):
        return _studio_min([row, *same_task], columns)
    if "answer" in row and row["answer"] in ("accept", "reject", "ignore") and not _PRODIGY_KEYS.isdisjoint(row):
        return _prodigy(row, columns)
    return None


def _prodigy(row: Row, columns: Columns) -> _Task:
    """With `--label-column answer`, a yes-or-no project's rejections are its second label."""
    if row["answer"] == "ignore" or (row["answer"] == "reject" and "answer" not in columns.label):
        return _Task("Prodigy", row, [], "rows that the annotator rejected or ignored")
    spans = [span for span in row.get("spans") or () if not isinstance(span, Mapping) or span.get("answer") != "reject"]
    names = {option["id"]: option.get("text", option["id"]) for option in row.get("options") or ()}
    chosen = [each if isinstance(each, str) else names.get(each, each) for each in row.get("accept") or ()]
    answers = {**row, "spans": spans, "accept": chosen}
    if not columns.label:
        asked = ["accept"] if "accept" in row or names else ["label"] if "label" in row else ["spans"]
        asked += ["spans"] if asked == ["accept"] and row.get("_view_id") == "blocks" and "tokens" in row else []
        answers = {question: answers[question] for question in asked}
    return _Task("Prodigy", {name: value for name, value in row.items() if name != "tokens"}, [answers])


def _studio(row: Row) -> _Task:
    given = [
        each
        for each in row.get("annotations") or row.get("completions") or ()
        if not (each.get("was_cancelled") or each.get("skipped"))
    ]
    answers = []
    for annotation in [each for each in given if each.get("ground_truth")] or given:
        by_question: dict[str, list[Any]] = {}
        for result in annotation.get("result") or ():
            if "value" in result:  # a relation between two spans has none
                by_question.setdefault(result["from_name"], []).extend(_studio_values(result["value"]))
        answers.append(by_question)
    return _Task("Label Studio", row["data"], answers, "tasks that nobody labelled")


def _studio_min(rows: Sequence[Row], columns: Columns) -> _Task:
    """Label Studio's JSON-MIN and CSV mix answers with data, so answers are recognised by name, or by being spans."""

    def answers(row: Row) -> Row:
        names = [str(name) for name in row if name not in _STUDIO_METADATA]
        wanted = [names[column] for role in ("label", "target") for column in columns.matches(role, names)]
        marked = [name for name in names if isinstance(row[name], list) and "'labels'" in str(row[name][:1])]
        return {name: _studio_values(row[name]) for name in wanted or marked}

    given = [answers(row) for row in rows if row["annotation_id"] not in (None, "")]
    return _Task("Label Studio", rows[0], given, "tasks that nobody labelled")


def _studio_values(value: Any) -> list[Any]:
    """Flattens an annotation into a list of labels, of written texts, or of spans."""
    if isinstance(value, list):
        return [each for item in value for each in _studio_values(item)]
    if not isinstance(value, Mapping):
        return [value]
    if "start" in value:
        return [{**value, "label": label} for label in value.get("labels") or value.get("choices") or ()]
    if "taxonomy" in value:
        return ["/".join(path) for path in value["taxonomy"]]
    return _studio_values(next((value[key] for key in ("choices", "rating", "number", "text") if key in value), []))


class _TaskReader:
    def __init__(self, context: Reading, name: object) -> None:
        self._context, self._name = context, name
        self._questions, self._blank_tasks = set[str](), 0

    def cells(self, place: str, row: Row, task: _Task) -> Cells | None:
        context, where = self._context, f"{self._name}, {place}"
        context.notes.format = f"an export of {task.tool}"
        text = self._text(task.data, where)
        if not context.labelled:
            return Cells(place, text, fields=dict(row) if context.keeps_fields else None)
        if not task.answers:
            context.notes.skipped[task.skipped] += 1
            return None
        answers = [self._answer(each, where) for each in task.answers]
        if context.columns.target:
            references = [text for answer in answers for text in answer]
            context.notes.skipped[task.skipped] += not references
            return Cells(place, text, "source", references, "target") if references else None
        return Cells(place, text, _majority_vote(answers, where))

    def finish(self) -> None:
        if self._blank_tasks and not self._questions:
            raise NoSuchColumn(f"{self._name}: no row has an answer under a known name; give it with --label-column")

    def _text(self, data: Row, where: str) -> Any:
        names, columns = list(map(str, data)), self._context.columns
        written = [column for column, value in enumerate(data.values()) if isinstance(value, str)]
        column = written[0] if len(written) == 1 and not columns.text else columns.find("text", names, where)
        self._context.notes.columns.setdefault("text", names[column])
        return list(data.values())[column]

    def _answer(self, answers: Row, where: str) -> Any:
        """Returns one annotator's answer, or an empty list if unanswered. For entities, that means there are none."""
        names, columns = list(map(str, answers)), self._context.columns
        role = "target" if columns.target else "label"
        is_named = bool(columns.label or columns.target)
        if not names or (is_named and not columns.matches(role, names)):
            self._blank_tasks += 1
            return []
        question = names[columns.find(role, names, where) if is_named else 0]
        self._questions.update([question] if is_named else names)
        if len(self._questions) > 1 and not is_named:
            first, second, *_ = sorted(self._questions)
            raise InputError(f"{where}: both {first!r} and {second!r} hold answers; choose with --label-column")
        self._context.notes.columns.setdefault(role, question)
        return answers[question]


def _majority_vote(answers: Sequence[Any], where: str) -> Any:
    """Returns the answer that more than half of the annotators gave."""
    if len(answers) == 1:
        return answers[0]

    def vote(answer: Sequence[Any]) -> frozenset[Any]:
        return frozenset(
            (each["start"], each["end"], each["label"]) if isinstance(each, Mapping) else each for each in answer
        )

    ((winner, votes),) = Counter(map(vote, answers)).most_common(1)
    if 2 * votes <= len(answers):
        raise InputError(f"{where}: its annotators disagree; mark one annotation as the ground truth, or delete one")
    return next(answer for answer in answers if vote(answer) == winner)
