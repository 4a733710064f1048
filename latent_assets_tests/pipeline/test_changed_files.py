"""`plan` names changed captions, repeats and clips, and counts a video as one file."""

from latent_assets.pipeline.changed_files import changed_files
from latent_assets.pipeline.tallies import DuplicateTally, SampleTally
from latent_assets.store import SampleTable
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.models.video_vaes import save_video_vae
from latent_assets_tests.videos import mp4


def clips(videos, rejects=()):
    """Return a table. Each video has one hex digit for its bytes, and the starts of its clips."""
    rows = [(name, file, start) for name, (file, starts) in videos.items() for start in starts]
    return SampleTable(
        keys=[f"{name}#{start}" for name, _, start in rows],
        labels=[-1] * len(rows),
        hashes=[f"{file}{start:015x}" * 2 for _, file, start in rows],
        file_hashes=[file * 32 for _, file, _ in rows],
        clip_frames=[5] * len(rows),
        rejects=dict.fromkeys(rejects, "damaged"),
        stamp="",
        decode="",
        decoders="",
    )


def test_a_video_is_one_file_however_many_clips_it_gives():
    before = clips({"a": ("1", [0, 5]), "b": ("2", [0, 5]), "c": ("3", [0, 5])}, rejects="d")
    after = clips({"a": ("1", [0, 2, 4]), "b": ("9", [0]), "d": ("4", [0, 2]), "e": ("5", [0, 2])})
    assert changed_files(before, after, [], ["video.stride 5 → 2"]) == {
        "cut into other clips (video.stride 5 → 2)": ["a"],
        "changed": ["b"],
        "no longer rejected": ["d"],
        "added": ["e"],
        "removed": ["c"],
    }


def test_many_clips_do_not_hide_a_rejected_video_and_are_no_duplicates():
    table, samples, duplicates = (
        clips({"a": ("1", range(50))}, "b"),
        SampleTally(),
        DuplicateTally(),
    )
    samples.add(table)
    duplicates.add("00000", table)
    assert "1 of 2 samples are rejected" in samples.why_not_publishable(0.1)
    assert duplicates.count() == 0


def test_a_change_to_the_choice_of_clips_is_named_in_the_recipes_words(project):
    save_video_vae(project.folder / "wan")
    vae = {"model": "./wan"}
    write_files(project.folder / "videos", {"a.mp4": mp4()})
    video = {"size": 32, "frames": 5, "clips": "sliding", "stride": 4}
    project.settings |= {"source": "videos", "image": None, "video": video, "vae": vae}
    project.run()
    found = as_json("plan", project.recipe_file(video=video | {"stride": 8}))
    assert found["columns"]["moments"]["why"] == [
        "1 file cut into other clips (video.stride 4 → 8)"
    ]
    assert found["columns"]["moments"]["encoded"] == 0
    (loss,) = found["losses"]
    assert "a.mp4#4, a.mp4#12. The recipe cuts other clips (video.stride 4 → 8)" in loss
    found = as_json("plan", project.recipe_file(video=video | {"fps": 12}))
    assert found["columns"]["moments"]["why"] == ["video.fps 16.0 → 12.0"]


def test_further_captions_and_repeats_are_reasons(project):
    files = {f"3_cat/{n}.jpg": jpeg(n) for n in range(2)}
    files |= {"3_cat/0.txt": b"a cat\na pet", "3_cat/1.txt": b"a kitten"}
    write_files(project.folder / "kohya", files)
    project.settings |= {"source": "kohya", "captions": {"several": "all"}, "labels": False}
    project.run()
    write_files(project.folder / "kohya", {"3_cat/0.txt": b"a cat\na tabby"})
    found = as_json("plan", project.recipe_file(repeats=True))
    assert found["changes"] == ["2 files with another number of repeats", "1 file recaptioned"]
    assert found["losses"] == []
    write_files(project.folder / "kohya", {"3_cat/0.txt": b"a cat"})
    (loss,) = as_json("plan", project.recipe_file())["losses"]
    assert "only one caption for 1 sample that had several, such as 3_cat/0.jpg" in loss
