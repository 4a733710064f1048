"""These helpers lay out small datasets, read them as a run would, and follow the warnings."""

import io
import json
import re
from typing import NamedTuple

import yaml

from latent_assets.pipeline import list_recipe_source
from latent_assets.pipeline.tallies import ClassTally
from latent_assets.recipe import as_recipe
from latent_assets.sources import KINDS, findings_of, late_warnings
from latent_assets.store import SampleTable
from latent_assets_tests.datasets import write_files, write_tar, write_zip

WORDS = ["a blue kettle", "two ripe pears", "a wet road"]
SYNSETS = ["n00000011", "n00000022", "n00000033"]
PACKINGS = ["folder", "tar", "zip"]


class Reading(NamedTuple):
    labels: dict[str, int]
    captions: dict[str, str | None]
    classes: list[str]
    warnings: list[str]
    further_captions: dict[str, list[str]]
    repeats: dict[str, int]
    lines: dict[str, str]

    @property
    def rules(self):
        return [re.search(r"add (\S+) to the recipe's `accept`", w)[1] for w in self.warnings]


def as_bytes(content):
    if isinstance(content, dict | list):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def each(pattern, contents="xyz"):
    """Return a file for each of the contents, named by its number."""
    return {pattern.format(number): content for number, content in enumerate(contents)}


def names(*keys):
    return dict.fromkeys(keys, "x")


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def packed(members, kind="tar"):
    import tarfile
    import zipfile

    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, as_bytes(content))
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w:gz" if kind == "tgz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(as_bytes(content))
            archive.addfile(info, io.BytesIO(as_bytes(content)))
    return buffer.getvalue()


def parquet(class_names=None, **columns):
    """Return a Parquet file. `class_names` marks columns as Hugging Face's `ClassLabel`."""
    import pyarrow.parquet

    features = {k: {"_type": "ClassLabel", "names": v} for k, v in (class_names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), buffer := io.BytesIO())
    return buffer.getvalue()


def images(count=3):
    return [{"bytes": b"%d" % number, "path": f"p{number}.jpg"} for number in range(count)]


def lay_out(folder, files, packing="folder"):
    """Write the files as a folder or an archive below `folder`, and return its path."""
    files = {name: as_bytes(content) for name, content in files.items()}
    if packing == "folder":
        return write_files(folder / "a/b/set", files)
    return {"tar": write_tar, "zip": write_zip}[packing](folder / f"a/b/set.{packing}", files)


def read(source, **settings):
    """List and read a source. The keys lose the name of an archive that `lay_out` wrote."""
    recipe = as_recipe({"source": source, "store": "unused"} | settings)
    listing, tables, doubts = list_recipe_source(recipe, quiet=True), [], {}
    classes = ClassTally(listing.origin.classes.names)
    by_file = {"further_captions": {}, "repeats": {}}
    for kind, files in listing.files.items():
        for some in [[file] for file in files] if KINDS[kind].is_archive else [files]:
            shard = KINDS[kind].open(listing.origin, some)
            keys = [sample.key for sample in shard.samples()]
            findings = dict(vars(findings_of(shard)))
            for name, found in by_file.items():
                found |= {_short(key): value for key, value in findings.pop(name).items()}
            labels, captions = list(map(shard.label, keys)), list(map(shard.caption, keys))
            unused = {"hashes": [], "rejects": {}, "stamp": "", "decode": "", "decoders": ""}
            table = SampleTable(keys=keys, labels=labels, captions=captions, **unused, **findings)
            classes.add(str(len(tables)), table)
            tables.append(table)
            doubts = table.doubts | doubts
    ranks, labels, captions = {name: n for n, name in enumerate(classes.names)}, {}, {}
    for table in (table.ranked_among(ranks) for table in tables):
        keys = list(map(_short, table.keys))
        labels |= zip(keys, table.labels, strict=True)
        captions |= zip(keys, table.captions, strict=True)
    late = late_warnings(doubts | classes.doubts(), listing.origin)
    labels, captions = dict(sorted(labels.items())), dict(sorted(captions.items()))
    warnings, lines = [*listing.description.warnings(), *late], dict(listing.description.lines())
    return Reading(labels, captions, classes.names, warnings, **by_file, lines=lines)


def _short(key):
    return re.sub(r"^set\.(tar|zip)/", "", key)


def settle(source, rule, **settings):
    """Read a source that gets one warning, and again with the lines that the warning prints."""
    first = read(source, **settings)
    assert first.rules == [rule], first.warnings
    assert rule not in read(source, **settings, accept=[rule]).rules
    advice = re.search(r", add (`.*`) to the recipe\.", first.warnings[0])
    assert advice, first.warnings
    lines = re.findall(r"`(.*?)`", advice[1])
    second = read(**{"source": source} | settings | yaml.safe_load("\n".join(lines)))
    assert second.warnings == [], lines
    return second
