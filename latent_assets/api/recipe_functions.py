"""The library's `run`, `plan` and `import_cache` build a recipe, and hand it to the pipeline."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, cast

from latent_assets.api.host import temporary_settings
from latent_assets.api.progress import ProgressArgument, ProgressMeter
from latent_assets.api.reports import PlanReport, RunReport
from latent_assets.api.store_functions import PathLike, StoreLike, local_path
from latent_assets.errors import RecipeError, RunError, abridge, counted, get_logger
from latent_assets.formats import open_import
from latent_assets.pipeline import (
    Coverage,
    Part,
    PreparedRecipe,
    ShardReport,
    Stage,
    UsageTally,
    Withheld,
    forecast,
    prepare_dry_run,
    prepare_run,
    stages_shown,
)
from latent_assets.pipeline.row_counts import RowCounts, describe_samples
from latent_assets.recipe import Recipe, as_recipe
from latent_assets.recipe.overlays import as_plain
from latent_assets.store import Store, open_store

logger = get_logger(__name__)

RecipeLike = PathLike | Mapping[str, Any] | Recipe | None


def run(
    recipe: RecipeLike = None,
    *,
    rehash: bool = False,
    part: str | tuple[int, int] | None = None,
    progress: ProgressArgument = True,
    **overrides: Any,
) -> RunReport:
    """Bring a store up to date: encode what it lacks, and publish a snapshot.

    Args:
        recipe: The path of a YAML file, a mapping with the same keys, or a `Recipe`. It may be left
            out if the keywords give `source` and `store`.
        rehash: Whether to hash every file, whatever its size and time stamp.
        part: One share of the shards, as "I/N" or (I, N), with I from 0. The last part to end
            publishes.
        progress: True for a bar, False for none, or a function that takes each `Progress` event.
        **overrides: Keys of `Recipe`, which override the recipe field by field. Either of `devices`
            and `ray` replaces both.

    Returns:
        The counts of the run. `complete` is False only for a part that was not the last, and for a
        trial that published nothing.

    Raises:
        RecipeError: The recipe or the call is wrong.
        LatentAssetsError: The run failed. Finished shards are kept, and the exception's `report`
            counts them.

    Example:
        >>> report = la.run("recipe.yaml", batch_size=8, image={"flip": True})
        >>> report.samples, report.encoded["vae_moments"]
        (1000, 1000)
    """
    with temporary_settings(progress is True), _reporting_run() as report:
        if isinstance(part, tuple | list):
            part = "/".join(map(str, part))
        share = None if part is None else Part.parse(str(part))
        prepared = prepare_run(_overridden(recipe, overrides, ["rehash", "part"]))
        _materialize(prepared, report, progress, rehash, share)
    return report


def plan(
    recipe: RecipeLike = None,
    *,
    rehash: bool = False,
    time: bool = False,
    progress: ProgressArgument = True,
    **overrides: Any,
) -> PlanReport:
    """Find out what `run` would encode and why, and how much it would write. Nothing is written.

    Args:
        recipe: The path of a YAML file, a mapping with the same keys, or a `Recipe`. It may be left
            out if the keywords give `source` and `store`.
        rehash: Whether to hash every file, whatever its size and time stamp.
        time: Whether to load the models and time a few real batches, which gives `seconds`.
        progress: True for a bar, False for none, or a function that takes each `Progress` event.
        **overrides: Keys of `Recipe`, which override the recipe as they do in `run`.

    Returns:
        The forecast. A run that would fail or not fit raises nothing here: see `failures` and
        `fits`.

    Raises:
        RecipeError: The recipe or the call is wrong.
        LatentAssetsError: The source, a model or the store cannot be used.

    Example:
        >>> la.plan("recipe.yaml", features=["dinov2-vit-b"]).to_encode
        {'vae_moments': 0, 'encoder_features': 1000}
    """
    if overrides.pop("part", None) is not None:
        raise RecipeError("`plan` shows the work of all parts together. Leave `part` out.")
    with temporary_settings(progress is True):
        prepared = prepare_dry_run(_overridden(recipe, overrides, ["rehash", "time"]))
        prepared.origin.description.warn(prepared.recipe.strict)
        with ProgressMeter(progress, prepared.recipe) as meter:
            report = PlanReport(**forecast(prepared, meter, rehash=rehash, timed=time))
        for warning in report.warnings[len(prepared.origin.description.doubts) :]:
            logger.warning("%s", warning)
        return report


def import_cache(
    cache: PathLike,
    format: str,
    store: StoreLike,
    *,
    progress: ProgressArgument = True,
    **settings: Any,
) -> RunReport:
    """Turn another tool's cache of moments into a store, without encoding.

    Args:
        cache: The cache's folder or zip file.
        format: "repa", "edm2", "npz" or "audio-npy".
        store: The store to create or update, as a path, a URL or a `Store`.
        progress: True for a bar, False for none, or a function that takes each `Progress` event.
        **settings: Keys of `Recipe`, such as `split` or `image`. A cache does not say what made it,
            so `preset` or `vae` must.

    Returns:
        The counts of the import, as `run` gives them.

    Raises:
        RecipeError: The cache holds no moments, or not those of the declared model.
        LatentAssetsError: The import failed. The exception's `report` counts what was finished.

    Example:
        >>> la.import_cache("img512-sd.zip", "edm2", "edm2.zarr", preset="edm2-512").samples
        1281167
    """
    with temporary_settings(progress is True), _reporting_run() as report:
        if fixed := sorted(settings.keys() & {"source", "cache_format", "features", "storage"}):
            raise RecipeError(f"an import keeps the cache as it is. Leave out {abridge(fixed)}.")
        declared = {key: value for key, value in as_plain(settings).items() if value is not None}
        declared["store"] = str(store.path) if isinstance(store, Store) else store
        prepared = open_import(local_path(cache, "the cache"), format, declared)
        _materialize(prepared, report, progress)
    return report


def empty_run_report() -> RunReport:
    """Return the report of a run that has done nothing yet."""
    encoded = {"vae_moments": 0, "encoder_features": 0}
    counts = {"samples": 0, "rejected": 0, "complete": False, "snapshot": None, "encoded": encoded}
    return RunReport(**counts, added=0, removed=0, dropped_columns=[], **UsageTally().as_data())


def _overridden(recipe: RecipeLike, overrides: dict[str, Any], options: list[str]) -> Recipe:
    """Apply the overrides to the recipe. `options` lists the caller's keywords, for typo hints."""
    options = [*options, "recipe", "progress"]
    for keyword in overrides.keys() - Recipe.model_fields.keys():
        nearest = get_close_matches(keyword, [*Recipe.model_fields, *options], n=1)
        if nearest and nearest[0] in options:  # The recipe's validation suggests its own keys.
            raise RecipeError(f"there is no keyword {keyword!r}. Did you mean {nearest[0]!r}?")
    if isinstance(overrides.get("store"), Store):
        overrides["store"] = overrides["store"].path
    if overrides.get("devices") is not None or overrides.get("ray") is not None:
        overrides = {"devices": None, "ray": None} | overrides
    return as_recipe(recipe, overrides)


@contextmanager
def _reporting_run() -> Iterator[RunReport]:
    """Yield a report to fill in. Any exception, even Ctrl-C, gets it as the attribute `report`."""
    report = empty_run_report()
    try:
        yield report
    except BaseException as error:
        vars(error)["report"] = report
        raise


class _ShardCounter(ProgressMeter):
    """This observer counts each finished shard at once, so that a failed run has a report too."""

    def __init__(self, progress: ProgressArgument, recipe: Recipe, report: RunReport) -> None:
        super().__init__(progress, recipe)
        self.usage = UsageTally()
        self.counts = RowCounts()
        self._report = report

    def shard_finished(self, report: ShardReport) -> None:
        self._report.samples += len(report.table.keys)
        self._report.rejected += len(report.table.rejects)
        self.counts.add(RowCounts.of(report.table))
        for stage in self._report.encoded:
            self._report.encoded[stage] += report.encoded(cast(Stage, stage))
        if report.usage:
            self.usage.add(report)
            vars(self._report).update(self.usage.as_data())


def _materialize(
    prepared: PreparedRecipe,
    report: RunReport,
    progress: ProgressArgument,
    rehash: bool = False,
    part: Part | None = None,
) -> None:
    """Materialize the Dagster assets, and fill in the report."""
    from latent_assets.defs import materialize_all  # Dagster takes a second or two to import.

    report.encoded = dict.fromkeys(stages_shown(prepared.recipe), 0)
    with _ShardCounter(progress, prepared.recipe, report) as counter:
        coverage = materialize_all(prepared, counter, rehash, part)
    _add_coverage(report, coverage)
    own_missing = coverage.missing
    if part:
        own_missing = [s for s in own_missing if s in prepared.shards and part.has(s)]
    if own_missing:
        raise RunError(
            f"{coverage.describe()} The source changed meanwhile, or rows were found to be "
            "damaged. Run again."
        )
    if variants := counter.usage.describe():
        logger.info("%s", variants)
    if time_spent := prepared.timings.describe(prepared.recipe):
        report.seconds = cast(dict[str, float], prepared.timings.seconds)
        report.bottleneck = prepared.timings.bottleneck
        logger.info("%s", time_spent)
    if prepared.is_trial:
        report.limit = prepared.recipe.limit
    if isinstance(coverage, Withheld):
        logger.warning("%s", coverage.reason)
        published = prepared.ledger.snapshots.newest()
        assert published
        report.samples, report.withheld = published.record.rows, coverage.reason
        report.rejected = sum(shard.rejected for shard in published.record.shards)
    _add_row_counts(report, counter.counts, prepared)
    report.summary = _summary(report, prepared.recipe.store, part, coverage.missing)


def _add_coverage(report: RunReport, coverage: Coverage) -> None:
    """Copy the fields that apply to this store. `--json` leaves the others out."""
    names = ["complete", "snapshot", "added", "removed", "dropped_columns"]
    if coverage.complete:  # Otherwise the report keeps the counts of the shards that it saw.
        names += ["samples", "rejected"]
    if coverage.captioned or coverage.truncated:
        names += ["captioned", "truncated"]
    names += [
        name for name in ("unknown_tokens", "would_differ", "duplicates") if getattr(coverage, name)
    ]
    vars(report).update({name: getattr(coverage, name) for name in names})


def _add_row_counts(report: RunReport, seen: RowCounts, prepared: PreparedRecipe) -> None:
    """Add the counts of clips, captions and repeats, for the same rows that `samples` counts."""
    # The last part of a run, and a trial that publishes nothing, have seen only some of those rows.
    if seen.rows != report.samples and seen.as_data():
        seen = RowCounts()
        for table in open_store(prepared.recipe.store).tables():
            seen.add(RowCounts.of(table))
    vars(report).update(seen.as_data())


def _summary(report: RunReport, store: str, part: Part | None, missing: list[str]) -> str:
    inputs = "files" if report.clips else "samples"
    if missing:
        state = f"Part {part} is done"
    elif report.withheld:
        state = f"{store} stays as it was published"
    elif report.limit:
        state = f"{store} holds a trial on the first {report.limit:,} {inputs}"
    else:
        state = f"{store} is up to date"
    held = describe_samples(report.samples, vars(report))
    text = f"{state}: {held}, {report.rejected:,} rejected."
    if report.samples_per_epoch:
        text += f" With its repeats, an epoch has {report.samples_per_epoch:,} samples."
    if report.removed or 0 < report.added < report.samples:
        text += f" Added {report.added:,} and removed {report.removed:,}."
    encoded = []
    for stage, count in report.encoded.items():
        if count and stage == "text_embeddings" and report.further_captions:
            encoded.append(f"{counted(count, 'caption')} for {stage}")
        elif count:
            encoded.append(f"{count:,} for {stage}")
    text += f" Encoded {', '.join(encoded) or 'nothing'}."
    if missing and part:
        owners = abridge(map(str, sorted(set(map(part.owner_of, missing)))), 10)
        text += (
            f" Shards left to other parts: {len(missing):,}. Publishing waits for the parts "
            f"{owners}; run again any that has ended."
        )
    return text
