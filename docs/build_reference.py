"""Builds the API reference from the docstrings, as HTML. It needs `pip install ".[docs]"`.

python docs/build_reference.py FOLDER
"""

import importlib
import sys
import warnings
from pathlib import Path

MODULES = (
    "dam_jax.meta",
    "dam_jax.style",
    "dam_jax.style.losses",
    "dam_jax.style.systems",
    "dam_jax.kyc",
    "dam_jax.kyc.heads",
    "dam_jax.models",
    "dam_jax.models.language",
    "dam_jax.models.decoding",
    "dam_jax.training",
    "dam_jax.data",
    "dam_jax.errors",
    "dam_kernels",
    "dam_kernels.sparse_counts",
)
FOOTER = (
    "The examples assume jax, jnp, np, and models, style and kyc from dam_jax. "
    "style_run and kyc_run stand for finished run folders."
)


def main(folder: Path) -> None:
    import pdoc

    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            getattr(module, name)  # some load on first use
    pdoc.render.configure(docformat="google", footer_text=FOOTER, show_source=False)
    warnings.filterwarnings("error", "Found .* in .*__all__")  # a public name that cannot be documented
    pdoc.pdoc(*MODULES, output_directory=folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
