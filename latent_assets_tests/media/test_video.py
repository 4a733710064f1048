"""A video's clips have the frames that the program ffmpeg decodes, or the video is rejected."""

import io
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media import INPUT, modality_of
from latent_assets.media.video import clips as cutting
from latent_assets.media.video import containers, decoding, modality, packets, structure
from latent_assets.media.video.pixels import FrameCutter
from latent_assets.recipe import load_recipe
from latent_assets_tests.datasets import encoded, jpeg, picture, spy
from latent_assets_tests.videos import (
    H264,
    HEVC,
    SOUND,
    VP9,
    decoded_by_ffmpeg,
    expected_clip,
    levels_apart,
    made,
    mp4,
    nearest_frames,
    pattern,
    remuxed,
    with_a_damaged_packet,
    with_clean_aperture,
    with_dolby_vision,
    with_matrix,
    with_noise,
    with_pixel_crop,
)

SHORT_GROUPS = "-g 12 -sc_threshold 0"


def modality_for(section="video", **settings):
    return modality_of(load_recipe(None, {"source": "s", "store": "s.zarr", section: settings}))


def each_clip(data, key="a.mp4", **settings):
    settings = {"size": 48, "frames": [5], "clips": "consecutive"} | settings
    loader = modality_for(**settings).loader(None, {"downsampling": 4})
    return loader.clips(io.BytesIO(data), key)


def clips_of(data, **settings):
    return {clip.start: clip.decoded.arrays[INPUT] for clip in each_clip(data, **settings)}


def assert_like_ffmpeg(data, clips, **reference):
    assert clips
    for start, clip in clips.items():
        assert levels_apart(clip, expected_clip(data, start, clip.shape, **reference)) <= 2


def matroska(options=""):
    return made(f"{pattern()} {H264} {options} a.mkv")


ORDINARY = {
    "B-frames": [f"{pattern()} {H264} -bf 3 -b_strategy 0 a.mp4"],
    "MOV with sound first": [f"{SOUND} {pattern()} -map 0 -map 1 {H264} a.mov"],
    "MKV at 29.97 fps": [f"{pattern(rate='30000/1001')} {H264} a.mkv"],
    "VP9": [f"{pattern()} {VP9} -pix_fmt yuv420p a.webm"],
    "VP8 with hidden frames": [
        f"{pattern()} -c:v libvpx -pass 1 -f null -",
        f"{pattern()} -c:v libvpx -pass 2 -auto-alt-ref 1 -lag-in-frames 16 -b:v 20k a.webm",
    ],
    "live WebM": [f"{pattern()} {VP9} -pix_fmt yuv420p -live 1 a.webm"],
    "AV1": [f"{pattern()} -c:v libaom-av1 -usage realtime -cpu-used 8 -pix_fmt yuv420p a.mp4"],
    "HEVC": [f"{pattern()} {HEVC} -pix_fmt yuv420p a.mp4"],
    "10 bits": [f"{pattern()} {HEVC} -pix_fmt yuv420p10le a.mp4"],
    "ProRes": [f"{pattern()} -c:v prores a.mov"],
    "Motion JPEG": [f"{pattern()} -c:v mjpeg -pix_fmt yuvj422p a.mov"],
    "MPEG-4 with B-frames": [f"{pattern()} -c:v mpeg4 -bf 2 a.mkv"],
    "RGB": [f"{pattern()} -c:v libx264rgb a.mkv"],
    "grey": [f"{pattern()} -c:v ffv1 -pix_fmt gray a.mkv"],
    "odd sides": [f"{pattern('97x63')} {VP9} -pix_fmt yuv444p a.webm"],
    "odd sides in 4:2:0": [f"{pattern('97x63')} {VP9} -pix_fmt yuv420p a.webm"],
    "tall": [f"{pattern('48x128')} {H264} a.mp4"],
    "smaller than its bucket": [f"{pattern('32x24')} {H264} a.mp4"],
    "full range": [
        f"{pattern()} -vf scale=out_range=pc {VP9} -pix_fmt yuv420p -color_range pc a.webm"
    ],
    "BT.709": [f"{pattern()} {H264} -colorspace bt709 a.mp4"],
    "BT.2020": [f"{pattern()} {H264} -colorspace bt2020nc a.mp4"],
    "slower than fps": [f"{pattern(rate=8)} {H264} a.mp4"],
    "variable rate": [
        f"{pattern(seconds=2)} -vf 'select=lt(mod(n*n\\,11)\\,4)' -fps_mode vfr {H264} a.mp4"
    ],
    "late start": [f"{pattern()} {H264} -output_ts_offset 7.3 a.mkv"],
    "edit list": [f"{pattern(seconds=2)} {H264} a.mp4", "-ss 0.75 -i a.mp4 -c copy b.mp4"],
    "fragmented": [f"{pattern()} {H264} -g 10 -movflags frag_keyframe+empty_moov a.mp4"],
    "DASH": [f"{SOUND} {pattern()} {H264} -g 10 -movflags frag_keyframe+dash+global_sidx a.mp4"],
    "cut in an open group": [
        f"{pattern(seconds=2)} {H264} {SHORT_GROUPS} -x264-params open-gop=1:b-adapt=0 a.mkv",
        "-i a.mkv -ss 0.3 -c copy b.mkv",
    ],
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_the_frames_are_those_of_ffmpeg(kind):
    data = made(*ORDINARY[kind])
    clips = clips_of(data)
    assert list(clips)[:3] == [0, 5, 10]
    assert_like_ffmpeg(data, clips)


def test_frames_of_their_bucket_s_size_are_not_resized():
    data = mp4(size="64x64")
    assert_like_ffmpeg(data, clips_of(data, size=64))


def test_a_raw_stream_in_a_container_keeps_its_order():
    raw = f"{pattern()} {H264} -bf 3 -b_strategy 0 a.h264"
    clips = clips_of(made(raw, "-r 30 -i a.h264 -c copy -avoid_negative_ts make_zero a.mp4"))
    np.testing.assert_equal(clips, clips_of(made(*ORDINARY["B-frames"])))


@pytest.mark.parametrize(
    ("matrix", "turn"),
    [
        ((0, 1, -1, 0), "transpose=clock"),
        ((0, -1, 1, 0), "transpose=cclock"),
        ((-1, 0, 0, -1), "hflip,vflip"),
        ((-1, 0, 0, 1), "hflip"),
        ((1, 0, 0, -1), "vflip"),
        ((0, 1, 1, 0), "transpose=cclock_flip"),
        ((0, -1, -1, 0), "transpose=clock_flip"),
    ],
)
def test_the_display_matrix_turns_and_mirrors_before_the_bucket_is_chosen(matrix, turn):
    data = with_matrix(mp4(), *matrix)
    clips = clips_of(data)
    assert clips[0].shape[1:3] == ((56, 40) if "transpose" in turn else (40, 56))
    assert_like_ffmpeg(data, clips)
    assert_like_ffmpeg(mp4(), clips, filters=turn)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_anamorphic_pixels_are_widened(name):
    data = made(f"{pattern('64x64')} -vf setsar=3/2 {H264} {name}")
    clip = next(each_clip(data)).decoded
    assert clip.frame[:4] == (64, 96, 40, 56)
    assert_like_ffmpeg(data, {0: clip.arrays[INPUT]}, pixel_aspect=1.5)


def test_the_stream_or_the_container_may_state_the_shape_of_the_pixels():
    data = mp4(1, "-vf setsar=3/2", size="64x64").replace(b"pasp", b"free")
    width = data.index(b"tkhd") + 80
    only_in_the_stream = data[:width] + (64 << 16).to_bytes(4) + data[width + 4 :]
    overridden = made(f"{pattern('64x64')} {H264} a.mp4", "-i a.mp4 -c copy -aspect 3:2 b.mp4")
    for video in only_in_the_stream, overridden:
        assert next(each_clip(video)).decoded.frame[:2] == (64, 96)


def test_anamorphic_pixels_are_widened_before_they_are_turned():
    data = with_matrix(made(f"{pattern('64x64')} -vf setsar=3/2 {H264} a.mp4"), 0, 1, -1, 0)
    assert next(each_clip(data)).decoded.frame[:4] == (96, 64, 56, 40)


class TestCropping:
    """The edges that a container or a stream crops off are not shown."""

    # The second track is the one that is read, so the first must not lend it its aperture.
    TRACKS = f"{pattern()} -map 0 -map 0 {H264} -disposition:0 0 -disposition:1 default"
    TAGS = "-colorspace smpte170m -color_trc bt709 -color_primaries bt709 -color_range tv"

    @pytest.mark.parametrize("size", [32, 64])
    @pytest.mark.parametrize("container", ["mp4", "mkv"])
    def test_a_container_crops_before_the_bucket_is_chosen(self, container, size):
        whole = made(f"{self.TRACKS} {self.TAGS} -write_crc32 0 a.{container}")
        if container == "mp4":
            data = with_clean_aperture(whole, 40, 56, across=-18, down=2)
        else:
            data = with_pixel_crop(whole, left=10, top=6, right=46, bottom=2)
        assert next(each_clip(data)).decoded.frame[:2] == (56, 40)
        assert_like_ffmpeg(whole, clips_of(data, size=size), filters="crop=40:56:10:6")

    def test_frames_are_cropped_before_they_are_turned(self):
        data = with_matrix(with_clean_aperture(mp4(), 80, 40, 8, -12), 0, 1, -1, 0)
        assert_like_ffmpeg(mp4(), clips_of(data), filters="crop=80:40:16:0,transpose=clock")

    @pytest.mark.parametrize("aperture", [(96, 64, 0, 0), (0, 0, 0, 0), (90, 64, 9, 0)])
    def test_a_whole_or_impossible_aperture_changes_nothing(self, aperture):
        np.testing.assert_equal(clips_of(with_clean_aperture(mp4(), *aperture)), clips_of(mp4()))

    def test_a_damaged_header_raises_no_other_error(self):
        random = np.random.default_rng(0)
        for demuxer, data, first, last in [
            ("mp4", with_clean_aperture(mp4(), 80, 40, 0, 0), b"moov", b"stts"),
            ("mp4", made(*ORDINARY["DASH"]), b"sidx", b"moof"),
            ("matroska", matroska(), b"Lavf", b"Lavc"),
        ]:
            for _ in range(300):
                damaged = np.frombuffer(data, np.uint8).copy()
                places = random.integers(data.index(first), data.index(last), size=8)
                damaged[places] = random.choice([0, 1, 128, 255], size=8)
                with suppress(UnreadableError), io.BufferedReader(io.BytesIO(damaged)) as file:
                    structure.check_structure(file, demuxer)
                    for (width, _), box in structure.find_apertures(file, demuxer).values():
                        assert 0 <= box[0] < box[2] <= width

    def test_a_stream_may_crop_its_left_edge(self):
        data = remuxed(mp4(), "-bsf:v h264_metadata=crop_left=6:crop_top=4 a.mp4")
        assert_like_ffmpeg(mp4(), clips_of(data), filters="crop=90:60:6:4")


@pytest.mark.parametrize(("size", "matrix"), [("1280x720", "bt709"), ("720x576", "bt601")])
def test_an_untagged_video_has_the_matrix_of_its_size(size, matrix):
    source = f"-f lavfi -i color=0xe02040:s={size}:d=0.04,format=rgb24"
    untagged = f"scale=out_color_matrix={matrix},format=yuv420p,setparams=colorspace=unknown"
    clip = clips_of(made(f"{source} -vf {untagged} {H264} a.mp4"), frames=[1])[0]
    assert np.abs(clip - np.array([0xE0, 0x20, 0x40])).max() <= 2


@pytest.mark.parametrize(
    "codec", ["-c:v qtrle a.mov", f"{VP9} -pix_fmt yuva420p -lossless 1 a.webm"]
)
def test_transparent_parts_lie_over_white(codec):
    source = "-f lavfi -i color=black@0.25:s=64x64:d=0.4,format=rgba"
    assert np.abs(clips_of(made(f"{source} {codec}"))[0] - 191.0).max() <= 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_interlaced_frames_are_deinterlaced(name):
    fields = f"{pattern(rate=60)} -vf interlace=lowpass=0 -flags +ildct+ilme"
    data = made(f"{fields} {H264} {name}")
    clips = clips_of(data)
    assert_like_ffmpeg(data, clips, filters="bwdif=send_frame")
    assert levels_apart(clips[5], expected_clip(data, 5, clips[5].shape)) > 20


@pytest.mark.parametrize(("first_field", "order"), [("tff", "tb"), ("bff", "bt")])
def test_the_container_alone_may_say_that_frames_are_interlaced(first_field, order):
    fields = f"{pattern(rate=60)} -vf interlace={first_field}:lowpass=0 -field_order {order}"
    data = made(f"{fields} {VP9} -pix_fmt yuv420p a.mkv")
    assert_like_ffmpeg(data, clips_of(data), filters=f"bwdif=send_frame:{first_field}")


def test_a_progressive_film_from_a_disc_is_not_deinterlaced():
    data = made(f"{pattern()} -c:v mpeg2video -field_order tb a.mkv")
    with containers.open_track(io.BytesIO(data), "matroska", probes=False) as track:
        assert track.codec_context.field_order == 4
    assert_like_ffmpeg(data, clips_of(data))


def test_interlacing_that_starts_later_is_found():
    plain = f"{pattern()} {H264} a.ts"
    fields = f"{pattern(rate=60)} -vf interlace=lowpass=0 -flags +ildct+ilme {H264} b.ts"
    data = made(plain, fields, "-i concat:a.ts|b.ts -c copy a.mkv")
    assert_like_ffmpeg(data, clips_of(data), filters="bwdif=send_frame:deint=interlaced")


def test_frames_of_a_new_size_are_cut_to_the_same_bucket():
    parts = [f"{pattern(size, 16, 0.5)} {H264} {size}.ts" for size in ("96x64", "64x128")]
    joined = made(*parts, "-i concat:96x64.ts|64x128.ts -c copy a.mkv")
    clips = list(clips_of(joined, frames=[8]).values())
    for part, clip in zip(parts, clips, strict=True):
        assert clip.shape == (8, 40, 56, 3)
        assert_like_ffmpeg(made(part), {0: clip})


def test_cover_art_beside_a_picture_track_is_passed_over():
    cover = f"{pattern('32x32')} -frames:v 1 cover.png"
    both = "-i cover.png -i a.mp4 -map 0 -map 1 -c copy -disposition:0 attached_pic b.mp4"
    data = made(cover, f"{pattern()} {H264} a.mp4", both)
    np.testing.assert_equal(clips_of(data), clips_of(mp4()))


def test_what_a_phone_appends_does_no_harm():
    np.testing.assert_equal(clips_of(mp4() + b"\x7f\0\0\0SEFT and more"), clips_of(mp4()))
    np.testing.assert_equal(clips_of(matroska() + bytes(99)), clips_of(matroska()))


@pytest.mark.parametrize("size", [32, 128])
def test_the_crop_musubi_resizes_frames_as_it_does_images(size):
    data, settings = mp4(), {"size": size, "crop": "musubi"}
    clip = clips_of(data, **settings)[0]
    with av.open(io.BytesIO(data)) as file:
        first = next(file.decode(video=0)).to_image()
    images = modality_for("image", **settings).loader(None, {})
    np.testing.assert_equal(clip[0], images.load(first).arrays[INPUT])


@pytest.mark.parametrize("crop", ["bucket", "musubi"])
@pytest.mark.parametrize("format", ["JPEG", "AVIF", "GIF"])
def test_an_image_is_a_clip_of_one_frame(crop, format):
    data = encoded(picture(3), format)
    (clip,) = each_clip(data, "a.jpg", size=64, crop=crop, frames=[17])
    image = modality_for("image", size=64, crop=crop).loader(None, {"downsampling": 4}).load(data)
    assert (clip.start, clip.decoded.frame) == (None, image.frame)
    np.testing.assert_equal(clip.decoded.arrays[INPUT], image.arrays[INPUT][np.newaxis])


class TestWork:
    """Only what the clips need is decoded, and only once."""

    @pytest.fixture
    def decoded(self, monkeypatch):
        """Collect the number of every frame that leaves the decoder."""
        numbers, decode = [], decoding._decode_runs

        def counting(*arguments):
            for frame in decode(*arguments):
                numbers.append(frame.pts)
                yield frame

        monkeypatch.setattr(decoding, "_decode_runs", counting)
        return numbers

    def test_overlapping_clips_share_their_frames(self, decoded):
        with spy(FrameCutter, "cut") as cut:
            clips = clips_of(mp4(), clips="sliding", stride=1)
        assert list(clips) == list(range(13))
        assert_like_ffmpeg(mp4(), clips)
        times, _ = decoded_by_ffmpeg(mp4())
        used = {number for start in clips for number in nearest_frames(times, start, 5, 16)}
        assert cut.call_count == len(used)
        assert len(decoded) == len(set(decoded))

    def test_decoding_ends_with_the_last_wanted_frame(self, decoded):
        assert list(clips_of(mp4(8, SHORT_GROUPS), clips="first")) == [0]
        assert max(decoded) < 12  # Frame 7 is the last one wanted, and its group ends there.

    @pytest.mark.parametrize(
        "options",
        [
            f"{H264} {SHORT_GROUPS} a.mp4",
            f"{H264} {SHORT_GROUPS} -x264-params open-gop=1:b-adapt=0 a.mkv",
            f"{HEVC}:keyint=12 -pix_fmt yuv420p a.mp4",
            f"{VP9} -pix_fmt yuv420p -g 12 a.webm",
        ],
    )
    def test_long_gaps_are_not_decoded(self, decoded, options):
        data = made(f"{pattern(seconds=8)} {options}")
        assert_like_ffmpeg(data, clips_of(data, clips="spread", count=4))
        assert len(decoded) == len(set(decoded)) < 100

    def test_a_keyframe_that_only_starts_a_refresh_is_not_trusted(self):
        data = mp4(8, f"{SHORT_GROUPS} -intra-refresh 1")
        assert_like_ffmpeg(data, clips_of(data, clips="spread", count=4))

    @pytest.mark.parametrize("codec", [H264, f"{VP9} -pix_fmt yuv420p", "-c:v mpeg4"])
    def test_a_file_that_calls_every_frame_a_keyframe_is_not_believed(self, codec):
        honest = made(f"{pattern(seconds=4)} {codec} -g 300 a.mp4")
        data = honest.replace(b"stss", b"free")
        assert_like_ffmpeg(honest, clips_of(data, clips="spread", count=3))

    def test_threads_give_the_same_frames(self, monkeypatch):
        data = mp4(8, SHORT_GROUPS)
        alone = clips_of(data), clips_of(data, clips="spread", count=4)
        monkeypatch.setattr(decoding, "_MIN_PACKETS_FOR_THREADS", 0)
        np.testing.assert_equal((clips_of(data), clips_of(data, clips="spread", count=4)), alone)

    def test_a_clip_is_given_before_the_next_one_is_decoded(self, decoded):
        next(each_clip(mp4(8, SHORT_GROUPS)))
        assert max(decoded) < 12


def half(data):
    return data[: len(data) * 2 // 3]


def zeroed(data, start, stop):
    start, stop = int(len(data) * start), int(len(data) * stop)
    return data[:start] + bytes(stop - start) + data[stop:]


def without_its_last_fragment(data):
    return data[: data.rindex(b"moof") - 4]


def dolby_vision(tags=""):
    return remuxed(
        with_dolby_vision(made(f"{pattern()} {HEVC} {tags} -frames:v 1 a.hevc")), "a.mp4"
    )


COVER_ONLY = f"{SOUND} -i cover.png -map 0 -map 1 -c:v copy -disposition:v attached_pic a.mp4"
REJECTED = {
    "empty": (lambda: b"", "the file is empty"),
    "text": (lambda: b"These are my notes.", "not an MP4, MOV, MKV or WebM file"),
    "image": (lambda: jpeg(0), "not an MP4, MOV, MKV or WebM file"),
    "pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "AVI": (lambda: made(f"{pattern()} a.avi"), "an AVI file, whatever its name says"),
    "transport stream": (lambda: made(f"{pattern()} a.ts"), "an MPEG transport stream"),
    "MP4 without its index": (lambda: half(mp4()), "cut short"),
    "MP4 with its index first": (lambda: half(mp4(1, "-movflags faststart")), "cut short"),
    "MP4 that lacks a byte": (lambda: mp4(1, "-movflags faststart")[:-1], "cut short"),
    "fragments": (lambda: half(made(*ORDINARY["fragmented"])), "cut short"),
    "DASH": (lambda: without_its_last_fragment(made(*ORDINARY["DASH"])), "cut short"),
    "MKV": (lambda: half(matroska()), "cut short: it has .* bytes, but should have"),
    "live WebM": (lambda: half(made(*ORDINARY["live WebM"])), "cut short"),
    "MKV that ends in zeros": (lambda: zeroed(matroska(), 0.8, 1), "cut short or damaged"),
    "MKV with a hole": (lambda: zeroed(matroska(), 0.7, 0.8), "cut short or damaged"),
    "only sound": (lambda: made(f"{SOUND} a.mp4"), "it has no picture track$"),
    "only cover art": (
        lambda: made(f"{pattern()} -frames:v 1 cover.png", COVER_ONLY),
        "no picture track, only cover art",
    ),
    "unknown codec": (
        lambda: matroska().replace(b"V_MPEG4/ISO/AVC", b"V_MPEG4/ISO/XYZ"),
        "a codec that FFmpeg cannot decode",
    ),
    "too short": (lambda: mp4(0.2), "too short: it fills 3 of the 5 frames .* at 16 fps"),
    "PQ": (lambda: mp4(1, "-color_trc smpte2084"), r"HDR video \(PQ\)"),
    "HLG": (lambda: mp4(1, "-color_trc arib-std-b67"), r"HDR video \(HLG\)"),
    "YCgCo": (lambda: mp4(1, "-colorspace ycgco"), "rare colour matrix"),
    "tilted": (lambda: with_matrix(mp4(), 0.866, 0.5, -0.5, 0.866), "turned by -?\\d+ degrees"),
    "thin": (lambda: mp4(1, "-vf setsar=50"), "4800x64, which is over the limit of 32 to 1"),
    "endless": (
        lambda: matroska("-vf setpts=PTS*100000 -fps_mode passthrough"),
        "over the limit of 24 hours",
    ),
}


@pytest.mark.parametrize("kind", REJECTED)
def test_a_bad_video_is_rejected_before_its_first_clip(kind):
    make, reason = REJECTED[kind]
    with pytest.raises(UnreadableError, match=reason):
        next(each_clip(make()))


def test_dolby_vision_is_rejected_unless_its_picture_is_plain_sdr():
    with pytest.raises(UnreadableError, match=r"HDR video \(Dolby Vision\)"):
        clips_of(dolby_vision(), frames=[1])
    assert clips_of(dolby_vision("-color_trc bt709"), frames=[1])


@pytest.mark.parametrize("threads_from", [0, 1000])
@pytest.mark.parametrize(
    ("options", "damage"),
    [
        (f"{H264} {SHORT_GROUPS} a.mp4", with_noise),
        (f"{HEVC}:keyint=12 -pix_fmt yuv420p a.mp4", lambda packet: bytes(len(packet))),
        (f"{VP9} -pix_fmt yuv420p -g 12 a.webm", lambda packet: bytes(len(packet))),
    ],
)
def test_a_damaged_packet_ends_the_clips(options, damage, threads_from, monkeypatch):
    monkeypatch.setattr(decoding, "_MIN_PACKETS_FOR_THREADS", threads_from)
    data, clips = made(f"{pattern(seconds=8)} {options}"), {}
    damaged = each_clip(with_a_damaged_packet(data, 60, damage))
    with pytest.raises(UnreadableError, match=r"damaged: decoding fails near [12]\.\d\d s"):
        clips.update((clip.start, clip.decoded.arrays[INPUT]) for clip in damaged)
    assert 20 <= max(clips) <= 25
    assert_like_ffmpeg(data, clips)


def test_a_b_frame_that_copies_from_a_damaged_later_frame_is_not_stored():
    # Packet 5 holds frame 8, and the clip ends with frame 7.
    whole = made(*ORDINARY["B-frames"])
    data = with_a_damaged_packet(whole, 5, lambda old: old[: len(old) // 2].ljust(len(old), b"\0"))
    with pytest.raises(UnreadableError, match=r"damaged: decoding fails near 0\.27 s"):
        next(each_clip(data))


@pytest.mark.parametrize(
    ("module", "limit", "reason"),
    [
        (containers, "MAX_FRAME_PIXELS", "frames of 96x64 are over the limit of 20 pixels"),
        (packets, "MAX_FRAMES", "over the limit of 20 frames"),
    ],
)
def test_a_video_over_a_limit_is_not_decoded(module, limit, reason, monkeypatch):
    monkeypatch.setattr(module, limit, 20)
    monkeypatch.setattr(cutting, "decode_frames", None)
    with pytest.raises(UnreadableError, match=reason):
        clips_of(mp4())


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile real.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(playlist, tmp_path, monkeypatch):
    (tmp_path / "real.mp4").write_bytes(mp4())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnreadableError, match="a playlist"):
        clips_of(playlist.encode())
    with (
        pytest.raises(UnreadableError),
        containers.open_track(io.BytesIO(playlist.encode()), "mp4", probes=True),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["B-frames", "MKV at 29.97 fps", "live WebM", "fragmented"])
def test_random_damage_gives_clips_or_a_reason(kind):
    data, random, rejected = made(*ORDINARY[kind]), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(len(data), size=4)] = random.integers(256, size=4)
        try:
            assert len(next(each_clip(damaged.tobytes())).decoded.arrays[INPUT]) == 5
        except UnreadableError:
            rejected += 1
    assert 0 < rejected < 150


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop": "adm"}, "clips need buckets"),
        ({"clips": "sliding"}, "needs `stride` too"),
        ({"count": 3}, "is for `clips: spread` only"),
        ({"frames": []}, r"video\.frames"),
        ({"fps": 1e9}, r"video\.fps .* 1000"),
        ({"size": 40}, r"video\.size is 40, .* \(video\.step\)"),
    ],
)
def test_wrong_settings_are_explained(settings, message):
    with pytest.raises(RecipeError, match=message):
        modality_for(**settings).views({})


def test_a_failing_disk_is_not_the_file_s_fault():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size > 10_000:
                raise OSError(5, "Input/output error")
            return super().read(size)

    loader = modality_for().loader(None, {})
    with pytest.raises(OSError, match="Input/output error"):
        next(loader.clips(Failing(mp4()), "a.mp4"))


def test_the_extra_installs_the_pyav_that_a_recipe_asks_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["video"] == ["av>={}.{}.{}".format(*modality._MIN_PYAV)]


@pytest.mark.parametrize("version", ["absent", "18.1.0"])
def test_a_recipe_names_the_missing_extra(version, monkeypatch):
    monkeypatch.setattr(modality, "_pyav_version", lambda: version)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RecipeError, match=rf"PyAV is {version}.*latent-assets\[video\]"):
        modality_for().check_source(None, {})
    loader = modality_for().loader(None, {})
    assert len(loader.load(Image.new("RGB", (9, 9))).arrays[INPUT]) == 1
    with pytest.raises(UnreadableError, match=r"latent-assets\[video\]"):
        loader.load(mp4())


@pytest.mark.parametrize(
    "choice",
    [
        {"frames": [9]},
        {"clips": "consecutive"},
        {"clips": "sliding", "stride": 3},
        {"clips": "spread", "count": 3},
    ],
)
def test_the_choice_of_clips_changes_the_criteria_but_not_the_fingerprint(choice):
    plain, other = modality_for(), modality_for(**choice)
    assert other.views({}) == plain.views({})
    assert not other.loader(None, {}).accepts_what_passed(plain.loader(None, {}).criteria)


@pytest.mark.parametrize("change", [{"fps": 24}, {"size": 128}, {"crop": "musubi"}])
def test_the_rate_and_the_crop_change_both(change):
    plain, other = modality_for(), modality_for(**change)
    assert other.views({})[0].settings["video"] != plain.views({})[0].settings["video"]
    assert other.loader(None, {}).criteria != plain.loader(None, {}).criteria
