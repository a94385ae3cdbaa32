"""``gpuflow tune``."""

from __future__ import annotations

from gpuflow.cli import reports
from gpuflow.cli.terminal import print_json, say
from gpuflow.data.stdout import stdout_to_stderr
from gpuflow.errors import UsageError, counted, notice
from gpuflow.runtime import tuned
from gpuflow.tools.tune import Trial, tune
from gpuflow.tools.workload import Workload


def show(workload: Workload, seconds: float, json: bool) -> None:
    path = workload.pipeline.path
    assert path
    if workload.options.serial:
        raise UsageError("--serial runs use no tuned settings, so there is nothing to tune; leave it out")
    file = tuned.file_for(path)
    reports.check_places({"tune": file}, workload)
    digest = tuned.digest(path, workload.whole)  # of what is tuned, even if it is edited meanwhile
    with stdout_to_stderr():
        outcome = tune(workload, seconds, _tell)
    record = tuned.TunedFile(
        device=tuned.device_name(workload.ordinal), digest=digest, settings=outcome.settings
    )
    reports.write(file, record.model_dump_json(indent=1) + "\n")
    if json:
        print_json(
            {
                "file": str(file),
                **record.model_dump(mode="json"),
                "default_items_per_second": outcome.default_rate,
                "items_per_second": outcome.rate,
                "trials": [trial._asdict() for trial in outcome.trials],
            }
        )
        return
    if not outcome.trials:
        notice("there is nothing to try; give a kernel candidates, as in 'tune: {block: [[128], [256]]}'")
    tried = f"{counted(len(outcome.trials), 'candidate')} tried on {outcome.description}"
    if outcome.settings == tuned.Settings():
        say(f"{tried}; none beats the defaults ({outcome.rate:,.1f} items/s) by more than the noise")
    else:
        gain = outcome.rate / outcome.default_rate
        say(f"{tried}: {outcome.default_rate:,.1f} -> {outcome.rate:,.1f} items/s ({gain:.2f}x), with")
        # Of the changes to one kernel or flag, the last one kept stands.
        kept = [trial.change for trial in outcome.trials if trial.outcome == "kept"]
        for change in {_topic(change): change for change in kept}.values():
            say(f"  {change}")
    say(f"wrote {file}")


def _topic(change: str) -> str:
    return change if change.startswith("--disable") else change.split()[0]


def _tell(trial: Trial) -> None:
    detail = f": {trial.reason}" if trial.ratio is None else f" ({trial.ratio:.2f}x)"
    notice(f"{trial.change}: {trial.outcome}{detail}")
