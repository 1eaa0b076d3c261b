"""Our S-Acc beside an independent scorer's accuracy, on the outputs that other systems' authors released.

python -m experiments.style.judge_agreement DOMAIN OUTPUTS...
"""

import json
from pathlib import Path

import numpy as np
from scipy import stats

from dam_jax.data.disk.files import lines
from dam_jax.style.scoring import evaluation, judges
from experiments import common


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("domain", type=Path)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--scorer", type=Path, default=common.SCORER)
    options = parser.parse_args()
    split = evaluation.read(options.domain, "test")
    scored = common.score(options.scorer, options.domain / "test.jsonl", options.outputs)
    theirs = [each["acc"] for each in scored]
    result = {"systems": [path.stem for path in options.outputs], "scorer": theirs}
    for judge in (judges.ENCODER, judges.WORD_COUNTS):
        measure = evaluation.scorer(split, [], judge, judges.NO_MODEL)
        ours = [round(measure(list(lines(each)))["s_acc"], 1) for each in options.outputs]
        result[judge] = {
            "s_acc": ours,
            "accuracy_on_inputs": 100 - measure([row.text for row in split.rows])["s_acc"],
            "pearson": stats.pearsonr(ours, theirs)[0],
            "spearman": stats.spearmanr(ours, theirs)[0],
            "mean_difference": np.subtract(ours, theirs).mean(),
            "mean_absolute_difference": np.abs(np.subtract(ours, theirs)).mean(),
        }
    path = options.out / "judge_agreement.json"
    common.save(path, common.load(path) | {"machine": common.machine(), options.domain.name: result})
    print(json.dumps(result))


if __name__ == "__main__":
    main()
