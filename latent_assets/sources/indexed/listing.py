"""This module lists and describes the items of a factory's dataset, in the place of files."""

import os
from dataclasses import replace

from latent_assets.errors import RecipeError, abridge, counted
from latent_assets.factories.factory import Factory
from latent_assets.recipe import DatasetSettings
from latent_assets.sources import paths
from latent_assets.sources.annotating import Annotator
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.description import Description, Doubt
from latent_assets.sources.indexed.dataset import IndexedDataset
from latent_assets.sources.indexed.serving import Summary
from latent_assets.sources.kinds import INDEXED
from latent_assets.sources.labels import ranking
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.layout import describing, rules
from latent_assets.sources.layout.columns import are_sentences
from latent_assets.sources.layout.inventory import Inventory, Records
from latent_assets.sources.listing import Listing
from latent_assets.sources.partners.files import partner_title
from latent_assets.sources.walking import Walk


def list_dataset(
    settings: DatasetSettings,
    split: str | None,
    options: SourceOptions,
    workers: int | None = None,
    quiet: bool = False,
) -> Listing:
    """Build the factory's dataset, and list its items as `list_source` lists files.

    At most `workers` processes read the items.
    """
    rules.check_rule_names(options.accept)
    if members := options.members.model_dump(exclude_none=True):
        raise RecipeError(f"members.{min(members)} is for archives, but the source is a factory.")
    if options.partners:
        raise RecipeError(
            f"{partner_title(min(options.partners))} needs loose files, Parquet or Arrow, but the "
            "source is a factory. Save the dataset in one of those forms."
        )
    if options.repeats:
        raise RecipeError("a factory has no folders that could give repeats. Set `repeats: false`.")
    factory = Factory(settings)
    dataset = IndexedDataset(factory, split, options, workers)
    keys = list(filter(options.key_filter.takes, dataset.indexes))
    context = _with_tables(SourceContext(factory.folder, options, Classes(())), factory.name)
    context = replace(context, dataset=dataset)
    description = _describe(context, factory, dataset, len(keys))
    if not quiet:
        description.log()
        description.warn(options.strict)
    return Listing(replace(context, description=description), {INDEXED: keys}, [])


def _with_tables(context: SourceContext, name: str) -> SourceContext:
    """Read the recipe's tables, which a dataset's shards apply to their keys as an archive does."""
    if not (tables := context.rules.named_tables):
        return context
    inventory = Inventory(context, {}, archives=[name])
    locations = dict(zip(tables, paths.parse_locations(tables), strict=True))
    annotator = Annotator(inventory, Walk(context.root, context.root, context.rules), [], locations)
    if context.rules.labels and context.rules.labels.table:
        annotator.add_labels(None)
    annotator.add_captions(has_whole_folders=False)
    return inventory.context


def _describe(
    context: SourceContext, factory: Factory, dataset: IndexedDataset, count: int
) -> Description:
    options, summary, fields = context.rules, dataset.summary, dataset.summary.fields
    inventory = Inventory(context, {}, factory.name, is_whole=False)
    inventory.own_rows = Records("parquet", factory.name, summary.rows, None, summary.class_columns)
    inventory.label_origin = ranking.named_origin(options)
    if fields.label:
        inventory.label_origin = f"the items' {fields.label}"
    if context.caption_table:
        inventory.caption_origin = context.caption_table.name
    elif fields.caption:
        inventory.caption_origin = f"the items' {fields.caption}"
    if doubt := _sentences_as_labels(summary, options):
        inventory.noted["unread-captions"] = doubt
    unlisted = [*factory.unlisted_arguments(os.path.exists), *summary.unlisted_imports]
    if unlisted and not dataset.is_scanned:
        inventory.noted["unlisted-files"] = Doubt(" ".join(unlisted))
    named = Classes((), ranked=() if options.label_map else summary.class_names)
    facts = {
        "Samples": f"{counted(count, 'item')} of {factory.name}",
        "Labels": describing.describe_labels(inventory, named),
        "Captions": describing.describe_origins([inventory.caption_origin]),
        "Changes": "found by reading every item" if dataset.is_scanned else "found from `files`",
        "Excluded": options.key_filter.exclude
        and f"{abridge(options.key_filter.exclude)} ({counted(summary.length - count, 'item')})",
    }
    lines = [(topic, text) for topic, text in facts.items() if text]
    return Description(lines, rules.as_warnings(rules.find_doubts([inventory]), options))


def _sentences_as_labels(summary: Summary, options: SourceOptions) -> Doubt | None:
    """Find pairs of an image and its caption, each of which would get a class of its own."""
    texts = [text for row in summary.rows if isinstance(text := row.get("label"), str)]
    if summary.fields.label != "label" or options.label_column or not texts:
        return None
    if not are_sentences(texts):
        return None
    return Doubt(
        f"The items' labels, such as {texts[0]!r:.80}, look like captions.",
        "To read them as such",
        {"columns": {"caption": "label"}},
    )
