"""How fast does it encode on a CPU? Ours and the baselines take turns on the same generated JPEGs.

    unshare --map-root-user --net python benchmarks/speed [SECTION]...

It needs the `benchmarks` extra, which docs/development.md says how to install. It runs offline and
without Dagster. Only Ray Data and Daft need `unshare`, which gives them a network of their own.
`make gpu-check` measures a GPU.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["LATENT_ASSETS_TUNE_PROCESS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
sys.path.append(str(Path(__file__).parents[1]))

import buckets
import isolation
import measuring
import models
import stages
import wan

MODEL_SECTIONS = {"vae": models.compare_vaes, "features": models.compare_encoders}
OTHER_SECTIONS = {
    "wan": wan.compare_wan,
    "buckets": buckets.compare_buckets,
    "pipeline": stages.compare_pipelines,
    "threads": stages.compare_threads,
    "crops": stages.compare_crops,
    "writer": stages.compare_writers,
}
SECTIONS = [*MODEL_SECTIONS, *OTHER_SECTIONS]


def positive_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above zero.")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "sections",
        nargs="*",
        default=SECTIONS,
        metavar="SECTION",
        help=f"Choose from {', '.join(SECTIONS)}. The default is all of them.",
    )
    group = parser.add_argument_group("options of the sections vae and features")
    group.add_argument(
        "--contenders",
        type=partial(str.split, sep=","),
        default=list(models.CONTENDERS),
        metavar="NAME,NAME",
        help=f"Choose from {', '.join(models.CONTENDERS)}. The default is all of them.",
    )
    group.add_argument(
        "--rounds",
        type=positive_number,
        default=measuring.ROUNDS,
        help="Each contender runs this many times. The default is %(default)s.",
    )
    group.add_argument(
        "--images", type=positive_number, help="Each run times this many images after its warm-up."
    )
    arguments = parser.parse_args()
    for kind, chosen, known in [
        ("section", arguments.sections, SECTIONS),
        ("contender", arguments.contenders, models.CONTENDERS),
    ]:
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"There is no {kind} {unknown[0]!r}. Choose from {', '.join(known)}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    options = models.Options(arguments.contenders, arguments.rounds, arguments.images)
    if MODEL_SECTIONS.keys() & arguments.sections and models.ENGINES & set(options.contenders):
        isolation.require_loopback_only()
    sections: dict[str, Callable[[Path], None]] = OTHER_SECTIONS | {
        name: partial(compare, options) for name, compare in MODEL_SECTIONS.items()
    }
    for name in arguments.sections:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](Path(folder))


if __name__ == "__main__":
    main()
