import pickle

import pytest

from latent_assets.errors import SourceUnavailableError, UnreadableError
from latent_assets.sources import KINDS, VIDEOS_AND_IMAGES, SourceOptions, contract, list_source
from latent_assets_tests.sources.layouts import lay_out


def shard_of(source):
    listing = list_source([str(source)], None, "/unused", SourceOptions(VIDEOS_AND_IMAGES), True)
    kind, files = next((kind, files) for kind, files in listing.files.items() if files)
    return KINDS[kind].open(listing.origin, files)


def test_a_loose_video_is_opened_and_has_a_limit_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "MAX_SAMPLE_BYTES", 4)
    monkeypatch.setattr(contract, "MAX_VIDEO_BYTES", 10)
    source = lay_out(tmp_path, {"a.mp4": "0123456789", "b.jpg": "x", "c.MOV": "x" * 11})
    video, image, large = pickle.loads(pickle.dumps(list(shard_of(source).samples())))
    with video.open() as file:
        assert (file.seek(-3, 2), file.read(), file.seek(1), file.read(2)) == (7, b"789", 1, b"12")
    assert image.open is None
    with pytest.raises(UnreadableError, match="11 bytes is over the limit of 10 "), large.open():
        pass


@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_video_that_changes_while_it_is_open_fails_its_shard(tmp_path, is_rejected):
    source = lay_out(tmp_path, {"a.mp4": "old"})

    def read_while_it_grows():
        with next(shard_of(source).samples()).open():
            (source / "a.mp4").write_text("longer")
            if is_rejected:
                raise UnreadableError("cut short")

    with pytest.raises(SourceUnavailableError, match=r"a\.mp4 changed while it was read"):
        read_while_it_grows()
