"""Chooses the precision in which a model runs, from a ladder that leads down to float32."""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from latent_assets.models.loaded import HALF_TYPES, Check, Form, LoadedModel
from latent_assets.models.memory import is_out_of_memory
from latent_assets.models.rescaling import rescaled
from latent_assets.models.substitution import in_type
from latent_assets.recipe import Precision

logger = logging.getLogger(__name__)

TOLERANCE = 1e-2


class Rung(NamedTuple):
    precision: str
    is_rescaled: bool = False

    def __str__(self) -> str:
        return f"rescaled {self.precision}" if self.is_rescaled else self.precision


def ladder(model: LoadedModel, requested: Precision) -> list[Rung]:
    """Return the requested precision and the slower ones that a run may step down to."""
    names = [*model.device.fast_precisions(), "float32"]
    if requested in names:
        names = names[names.index(requested) :]
    elif requested in HALF_TYPES:
        names = [requested, *(name for name in names if name not in HALF_TYPES)]
    elif requested == "tf32" or model.description.is_discrete:
        # Under `auto` no code may change. A check of a few samples cannot promise that, and an
        # overflow leaves no trace in an integer.
        names = ["float32"]
    rungs = [Rung(name) for name in names]
    if names[0] == "float16" and model.network.rescalable:
        rungs.insert(1, Rung("float16", is_rescaled=True))
    return rungs


def fastest_within_tolerance(rungs: list[Rung], check: Check) -> Form:
    """The last rung is float32, so one always qualifies."""
    if check.model.network.is_from_factory:
        rungs = [rung for rung in rungs if _can_run(rung, check)]
    form, errors = _first_within_tolerance(rungs, check)
    assert form
    if errors and form.precision not in HALF_TYPES:
        logger.warning(
            "%s runs in %s, which is slow, because no faster form is within %.0e of float32: %s.",
            check.model.name,
            form.precision,
            TOLERANCE,
            ", ".join(f"{rung} {_verdict(error)}" for rung, error in errors.items()),
        )
    return form


def as_requested(rungs: list[Rung], check: Check) -> Form:
    """Return the best form that has the precision of the first rung, however far off it is."""
    requested = [rung for rung in rungs if rung.precision == rungs[0].precision]
    form, errors = _first_within_tolerance(requested, check)
    if form:
        return form
    finite = {rung: error for rung, error in errors.items() if not math.isnan(error)}
    if not finite:
        return _build(rungs[0], check)._replace(error=math.nan)
    best = min(finite, key=finite.__getitem__)
    if check.model.description.is_discrete:
        logger.warning(
            "%s in %s changes %.2g%% of an image's codes. `precision: auto` changes none.",
            check.model.name,
            best.precision,
            100 * finite[best],
        )
        return _build(best, check)._replace(error=finite[best])
    logger.warning(
        "%s in %s is %.1e from float32, and so are the values that it stores. "
        "`precision: auto` stays within %.0e.",
        check.model.name,
        best.precision,
        finite[best],
        TOLERANCE,
    )
    return _build(best, check)._replace(error=finite[best])


def _can_run(rung: Rung, check: Check) -> bool:
    """Try a user's module in half precision, where one that mixes types raises an exception."""
    try:
        if rung.precision in HALF_TYPES:
            check.run(_build(rung, check))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        logger.warning("%s cannot run in %s (%s).", check.model.name, rung, cause)
        return False
    return True


def _first_within_tolerance(
    rungs: Iterable[Rung], check: Check
) -> tuple[Form | None, dict[Rung, float]]:
    """Also return the error of each rung that was passed over."""
    errors: dict[Rung, float] = {}
    for rung in rungs:
        form = check.measured(_build(rung, check))
        if form.error <= (0 if check.model.description.is_discrete else TOLERANCE):
            return form, errors
        errors[rung] = form.error
        del form  # The next form may need its memory.
    return None, errors


def _build(rung: Rung, check: Check) -> Form:
    body, network = check.exact.body, check.model.network
    if rung.is_rescaled:
        body = rescaled(body, network.rescalable, lambda watched: check.run(Form(watched)))
    elif dtype := HALF_TYPES.get(rung.precision):
        body = in_type(body, dtype, network.too_large_for_float16 if dtype == torch.float16 else ())
    return Form(body, *rung)


def _verdict(error: float) -> str:
    return "overflows" if math.isnan(error) else f"is {error:.1e} off"
