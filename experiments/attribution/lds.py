"""The linear datamodeling score (LDS) of `dam attribute` under its defaults, beside that of bergson's EK-FAC.

    python -m experiments.attribution.lds DATA WORK [--bergson PYTHON]

Both are judged by the same retrainings. EK-FAC gets the tuned adapters and our tokens, and is given the best of five
dampings, chosen by these very retrainings. The same command resumes.
"""

import functools
import itertools
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dam_jax.attribution import results, tables, tuning
from dam_jax.attribution.examples import Example
from dam_jax.data import Corpus
from dam_jax.training import machine
from experiments import common
from experiments.attribution import peer, samples

DATA_SETS = {"sentiment": samples.reviews, "newsgroups": functools.partial(samples.newsgroups, max_words=12)}
DAMPINGS = (0.01, 0.1, 1.0, 10.0, 100.0)  # as multiples of the mean eigenvalue; bergson's default is 0.1
SEED = 0


def lds(scores: np.ndarray, check: results.Check) -> list[float]:
    """For each query."""
    predicted = np.array([-scores[np.array(rows) - 1].sum(0) for rows in check.rows])
    return [round(float(stats.spearmanr(*pair).statistic), 4) for pair in zip(predicted.T, np.array(check.true).T)]


def ours(options: Any, sample: Any, work: Path) -> dict[str, Any]:
    train = samples.write(work / "train.jsonl", sample(options.data, "train", options.rows, SEED))
    queries = samples.write(work / "queries.jsonl", sample(options.data, options.split, options.queries, SEED))
    flags = "--model", options.model, "--out", work / "ours", "--retrainings", options.retrainings
    common.dam("attribute", train, queries, *flags)
    record = results.read(work / "ours")
    assert record.scoring and record.scoring.check
    return {
        "steps": len(record.scoring.training_losses),
        "eps_root": record.eps_root,
        "scale": record.scoring.check.scale,
        "training loss": cost_of_smoothness(work),
        "lds": lds(np.load(work / "ours/scores.npy"), record.scoring.check),
    }


def reopened(work: Path) -> tuple[results.Record, tuning.Tuning]:
    stored, files = results.read(work / "ours"), (Corpus(str(work / f"{name}.jsonl")) for name in ("train", "queries"))
    return stored, tuning.Tuning(stored.settings, *(tables.read(own, "train", tables.ColumnNames()) for own in files))


def cost_of_smoothness(work: Path) -> dict[str, float]:
    """The training loss over the last quarter of the steps, with the command's `eps_root` and with none."""
    stored, job = reopened(work)
    assert stored.scoring
    with tuning.precision():
        both = {"smooth": stored.scoring.training_losses, "plain Adam": job.record(0.0).losses}
    return {name: round(float(np.mean(item[3 * len(item) // 4 :])), 4) for name, item in both.items()}


def ekfac(python: Path, work: Path, dampings: list[float]) -> dict[str, list[float]]:
    def tokenized(name: str, examples: list[Example]) -> dict[str, str]:
        def record(example: Example) -> dict[str, Any]:
            labels = np.full(len(example.tokens), -100)
            labels[example.scored] = example.tokens[example.scored]
            return {"input_ids": example.tokens.tolist(), "labels": labels.tolist(), "length": len(labels)}

        return {"dataset": str(samples.write(work / f"{name}_tokens.jsonl", map(record, examples)))}

    stored, job = reopened(work)
    assert stored.scoring and stored.scoring.check
    with tuning.precision():
        params = job.record(stored.eps_root, folder=next(work.glob("ours/run-*"))).params
    adapter = peer.save_adapter(job.model._replace(params=params), stored.settings.model, work / "adapter")
    index = {"run_path": str(work / "ekfac"), "model": str(adapter), "tokenizer": stored.settings.model}
    index |= {"data": tokenized("train", job.examples), "token_batch_size": 1024, "overwrite": True}
    pipeline, found = {"query": tokenized("queries", job.queries) | {"aggregation": "none"}, "resume": True}, {}
    for damping in dampings:
        for name in ("kfac_query", "scores"):  # the factors stay
            shutil.rmtree(work / "ekfac" / name, ignore_errors=True)
        settings = {"index_cfg": index, "hessian_cfg": {"method": "kfac", "ev_correction": True}}
        settings |= {"score_cfg": {}, "preprocess_cfg": {}}
        settings["hessian_pipeline_cfg"] = pipeline | {"inversion_cfg": {"damping_factor": damping}}
        found[str(damping)] = lds(peer.run(python, "ekfac", settings, work / "ekfac")[1], stored.scoring.check)
    return found


def table(result: dict[str, Any]) -> str:
    def cell(values: list[float] | None) -> str:
        return f"{np.mean(values):.3f} ({min(values):.2f} to {max(values):.2f})" if values else "not run"

    def row(name: str, entry: dict[str, Any]) -> list[str]:
        best = max(entry.get("ekfac", {}).values(), key=np.mean, default=None)
        losses = [f"{loss:.3f}" for loss in entry["training loss"].values()]
        return [name, cell(entry["lds"]), cell(best), f"{entry['scale']:.2f}", f"{entry['eps_root']:g}", *losses]

    header = "Data", "LDS: ours", "LDS: EK-FAC", "Our scale", "`eps_root`", "Training loss", "The same under plain Adam"
    return common.table(header, itertools.starmap(row, result["data sets"].items()))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bergson", type=Path, metavar="PYTHON", help="Of bergson's environment.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--only", nargs="+", choices=DATA_SETS, default=DATA_SETS)
    parser.add_argument("--split", choices=("dev", "test"), default="test", help="Of the queries.")
    for name, default in {"rows": 1600, "queries": 4, "retrainings": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    machine.keep_freed_memory()
    machine.cache_compilations()
    path = options.out / "attribution_lds.json"
    result = {"data sets": {}} | common.resumed(path, options, "model", "split", "rows", "queries", "retrainings")
    for name in options.only:
        work = options.work / name
        if name not in result["data sets"]:
            result["data sets"][name] = ours(options, DATA_SETS[name], work)
            common.save(path, result)
        tried = result["data sets"][name].get("ekfac", {})
        if options.bergson and (dampings := [each for each in DAMPINGS if str(each) not in tried]):
            result["data sets"][name]["ekfac"] = tried | ekfac(options.bergson, work, dampings)
            common.save(path, result)
    print(table(result))


if __name__ == "__main__":
    main()
