"""Which clients are held out, and how large the runs are."""

from typing import Any, NamedTuple

FOLDERS = {"classify": "sentiment", "lm": "lm", "ner": "ner"}

OURS = "ours"
# Each run also holds an equally trained head with no sketch. The tables' base is that of OURS.
MAIN = {OURS: {}, "paper": {"head": "concat"}, "moe": {"head": "moe"}}
ABLATIONS = {  # on NER, as in the paper's Table 6
    **{name: {"head": "concat", "sketch": name} for name in ("tfidf", "binary", "length", "summary")},
    **{name: {"head": name} for name in ("deep", "decompose", "moe-g")},
}


class Plan(NamedTuple):
    folds: list[list[str]]  # the clients that each holds out
    settings: dict[str, Any]
    model: str | None = None
    seen_rows: int | None = None  # scored, of each training client
    shares_backbone: bool = False  # between a seed's heads, where it is trained
    has_ablations: bool = False
    unseen_rows: int | None = None  # scored, of each held-out client


class Preset(NamedTuple):
    plans: dict[str, Plan]
    seeds: int = 3
    ablation_seeds: int = 1


def _folds(*lines: str) -> list[list[str]]:
    return [line.split() for line in lines]


_NER = "sec_filings twitter_g wikipedia"
_SENTIMENT = "electronics video_games"
_CPU = {"fine_tune": False, "sketch_hidden": 128}
_TINY = {"trunk_steps": 2, "head_steps": 2, "folds": 0, "groups": 4, "window": 32, "sketch_hidden": 8}

PRESETS = {
    "cpu": Preset(
        {
            "classify": Plan(_folds(_SENTIMENT), _CPU | {"rows_per_client": 500}, seen_rows=200),
            "lm": Plan(
                _folds("sci.space rec.autos talk.politics.mideast"),
                {"sketch_hidden": 128},
                seen_rows=40,
                shares_backbone=True,
            ),
            "ner": Plan(_folds(_NER), _CPU, has_ablations=True),
        }
    ),
    "paper": Preset(
        {
            "classify": Plan(
                _folds(
                    _SENTIMENT,
                    "industrial_and_scientific tools_and_home_improvement",
                    "books kindle_store",
                    "cds_and_vinyl digital_music",
                    "arts_crafts_and_sewing automotive",
                ),
                {"fine_tune": True},
            ),
            "lm": Plan(
                _folds(
                    "sci.space",
                    "comp.sys.ibm.pc.hardware",
                    "sci.crypt",
                    "alt.atheism",
                    "rec.autos",
                    "talk.politics.mideast",
                ),
                {"trunk_steps": 20_000, "trunk_rate": 2e-3, "dropout": 0.3},
                "lstm-large",
            ),
            # The paper's corpus needs a licence, so these are folds of the open ones.
            "ner": Plan(
                _folds(
                    _NER,
                    "twitter_a twitter_b",
                    "twitter_f twitter_h",
                    "web_answers web_email",
                    "web_reviews web_weblog",
                ),
                {"fine_tune": True},
                has_ablations=True,
            ),
        },
        ablation_seeds=3,
    ),
    "tiny": Preset(
        {
            "classify": Plan([["f"]], _TINY, "bert-tiny", 8),
            "lm": Plan([["f"]], _TINY, "lstm-tiny", 8, shares_backbone=True),
        },
        seeds=1,
    ),
}


def _trial(preset: Preset) -> Preset:
    """The same models and batches, for two steps a stage on a few rows: it shows that a machine can run the preset."""
    few = {"trunk_steps": 2, "head_steps": 2, "rows_per_client": 8}
    plans = {
        task: plan._replace(folds=plan.folds[:1], settings=plan.settings | few, seen_rows=4, unseen_rows=16)
        for task, plan in preset.plans.items()
    }
    return Preset(plans, seeds=1)


PRESETS["paper-trial"] = _trial(PRESETS["paper"])
