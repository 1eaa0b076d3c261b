"""The progress bar, on standard error."""

from rich import progress
from rich.console import Console

from dam_jax.runs import hosts


def bar(is_shown: bool = True) -> progress.Progress:
    """Every task added to the bar needs a field called `note`."""
    return progress.Progress(
        progress.TextColumn("{task.description:<10}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[note]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=1,
        speed_estimate_period=300,
        redirect_stdout=False,  # what a hook prints stays on standard output
        disable=not (is_shown and hosts.is_writer()),
    )
