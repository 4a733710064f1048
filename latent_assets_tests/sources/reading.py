from latent_assets.recipe import MemberSettings
from latent_assets.sources import IMAGES, KINDS, Classes, LabelMap, Origin, Rules, archive_kind


def open_archive(path, label_map=None, **members):
    rules = Rules(IMAGES, MemberSettings(**members), label_map and LabelMap(label_map))
    return KINDS[archive_kind(path.name)].open(
        Origin(path.parent, rules, Classes({""})), [path.name]
    )


def read_archive(path, label_map=None, **members):
    """Each member's bytes and label, by name."""
    source = open_archive(path, label_map, **members)
    found = {sample.key: sample.read() for sample in source.samples()}
    return {key.partition("/")[2]: (data, source.label(key)) for key, data in found.items()}
