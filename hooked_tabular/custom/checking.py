"""`check`: every promise on one model, and a report of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from hooked_tabular.custom import mixing, promises
from hooked_tabular.custom.trial import Comparison, NotApplicable, Trial
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import CheckError, HookError, InputError, TooLargeError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.upstream.verify import sample_table

Promise = Callable[[Trial], Iterable[Comparison]]

PROMISES: dict[str, Promise] = {
    "runs repeat": promises.runs_repeat,
    "hooks see whole activations": promises.hooks_see_whole_activations,
    "hooks are writable": promises.hooks_are_writable,
    "sublayers mix as declared": mixing.as_declared,
    "shortened runs": promises.shortened_runs,
    "batches": promises.batches,
    "cache replays": promises.cache_replays,
    "sweeps": promises.sweeps,
    "saving and loading": promises.saving_and_loading,
}
PARITY = "parity"
MOST_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found, by promise. It prints as a table."""

    errors: dict[str, float]
    """The largest absolute difference among each promise's comparisons."""
    faults: dict[str, list[str]]
    """For each promise that failed, what went wrong."""
    skipped: dict[str, str]
    """The promises that do not apply to this model, and why."""

    def __repr__(self) -> str:
        lines = [f"{'':30}{'largest error':>14}"]
        for name, error in self.errors.items():
            faults = self.faults.get(name, [])
            lines.append(f"{name:30}{error:>14.1e}{'  FAILED' if faults else ''}")
            lines += [f"    {fault}" for fault in faults[:MOST_SHOWN]]
            if faults[MOST_SHOWN:]:
                lines.append(f"    and {len(faults) - MOST_SHOWN} more")
        lines += [f"{name:30}not run: {reason}" for name, reason in self.skipped.items()]
        verdict = f"The check failed: {', '.join(self.faults)}." if self.faults else "Passed."
        return "\n".join([verdict, *lines])


def check(
    model: HookedTabularTransformer,
    table: Table | Inputs | None = None,
    reference: promises.Reference | None = None,
) -> Report:
    """Test the hooks' promises, and every shortcut against the plain run. Raises `CheckError`.

    Args:
        table: A small table. By default a seeded one with numbers, categories and missing cells.
        reference: Your own network, or a function, to compare with. It is called as
            `reference(x, y_context)` on the encoded tensors, and returns all of the head's
            outputs, `[batch, test_row, d_out]`.
    """
    if not isinstance(model, HookedTabularTransformer):
        raise InputError(f"check takes the ported model first, not a {type(model).__name__}.")
    if model.dtype not in (torch.float32, torch.float64):
        raise InputError(f"The check needs float32 or float64, and the model is in {model.dtype}.")
    if model.hooked:
        raise InputError("The model has hooks attached, which would turn its shortcuts off.")
    inputs = model.encode(sample_table(model, 24, 6) if table is None else table).single()
    if inputs.n_test < 2:
        raise InputError("The check needs at least two test rows.")
    try:
        trial = Trial(model, inputs)
    except HookError as error:
        raise CheckError(f"The check failed: a run with a hook on every point. {error}") from error
    chosen = PROMISES
    if reference is not None:
        chosen = PROMISES | {PARITY: partial(promises.parity, reference=reference)}
    report, cause = Report({}, {}, {}), None
    for name, promise in chosen.items():
        errors, faults = [0.0], []
        try:
            for comparison in promise(trial):
                errors.append(comparison.error)
                if not comparison.passed:
                    faults.append(str(comparison))
        except NotApplicable as reason:
            report.skipped[name] = str(reason)
            continue
        except TooLargeError:
            raise
        except Exception as error:  # from the model's own code, which is what is being checked
            faults.append(f"It raised {type(error).__name__}: {error}")
            cause = cause or error
        report.errors[name] = max(errors)
        if faults:
            report.faults[name] = faults
    if report.faults:
        raise CheckError(repr(report)) from cause
    return report
