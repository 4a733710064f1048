"""These functions make small videos with the program ffmpeg, and decode them with it too."""

import io
import re
import shlex
import struct
import subprocess
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
from PIL import Image

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p"
VP9 = "-c:v libvpx-vp9 -deadline realtime -cpu-used 8"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:pools=none"
SOUND = "-f lavfi -i sine=d=3:r=8000"


def ffmpeg(arguments, folder):
    """Run ffmpeg in the folder, and return what it logged."""
    command = ["ffmpeg", "-nostdin", "-hide_banner", *shlex.split(arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stderr


def pattern(size="96x64", rate=30, seconds=1):
    """Return the arguments for an input whose every frame differs plainly from the others."""
    return f"-f lavfi -i testsrc=s={size}:r={rate}:d={seconds},hue=h=37*n"


@cache
def made(*commands):
    """Run ffmpeg with each of these arguments, and return the bytes of the last one's output."""
    with tempfile.TemporaryDirectory() as folder:
        for arguments in commands:
            ffmpeg(arguments, folder)
        return (Path(folder) / commands[-1].split()[-1]).read_bytes()


def mp4(seconds=1, options="", **source):
    return made(f"{pattern(seconds=seconds, **source)} {H264} {options} a.mp4")


def with_matrix(data, a, b, c, d):
    """Set the display matrix in the header of an MP4 file's first track."""
    start = data.index(b"tkhd") + 44
    numbers = [round(number * 2**16) for number in (a, b, 0, c, d)]
    return data[:start] + struct.pack(">5i", *numbers) + data[start + 20 :]


def with_clean_aperture(data, width, height, across, down):
    """Add a box `clap` to the last picture track of an MP4 file whose index is at its end."""
    clap = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, 2 * across, 2, down, 1)
    data, end = bytearray(data), data.rindex(b"avcC") - 4
    for parent in b"avc1", b"stsd", b"stbl", b"minf", b"mdia", b"trak", b"moov":
        start = data.rindex(parent, 0, end) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4]) + len(clap)).to_bytes(4)
    return bytes(data[:end] + clap + data[end:])


def with_pixel_crop(data, left, top, right, bottom):
    """Put a crop in the place of the last picture track's colour tags in a Matroska file."""
    start = data.rindex(b"\x55\xb0", 0, data.index(b"\x1f\x43\xb6\x75"))
    length = 3 + data[start + 2] - 0x80
    edges = {0xCC: left, 0xBB: top, 0xDD: right, 0xAA: bottom}
    crop = b"".join(bytes([0x54, name, 0x81, pixels]) for name, pixels in edges.items())
    void = bytes([0xEC, 0x80 + length - len(crop) - 2])
    return data[:start] + (crop + void).ljust(length, b"\0") + data[start + length :]


def with_dolby_vision(hevc):
    """Append Dolby Vision's data for profile 5 to a raw HEVC stream of one frame."""

    def golomb(*numbers):
        return "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in numbers)

    header = f"{2:06b}{18:011b}{0:08b}1000{golomb(23)}011{golomb(2, 2, 4)}000001"
    pivots = f"{golomb(0)}{0:010b}{1023:010b}"
    line = f"{golomb(0, 0)}0" + 2 * (golomb(0) + "1" * 23)
    bits = f"{header}00{golomb(0, 0, 0)}{3 * pivots}{golomb(0, 0)}{3 * line}"
    length = (len(bits) + 7) // 8 + 4  # FFmpeg does not check the four bytes of the CRC.
    content = int(bits.ljust(8 * length, "1"), 2).to_bytes(length)
    return hevc + b"\0\0\0\1\x7c\x01\x19" + content + b"\x80"


def remuxed(data, options):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "video").write_bytes(data)
        ffmpeg(f"-i video -c copy {options}", folder)
        return (Path(folder) / options.split()[-1]).read_bytes()


def with_a_damaged_packet(data, number, damage):
    with av.open(io.BytesIO(data)) as file:
        packet = bytes(list(file.demux(video=0))[number])
    return data.replace(packet, damage(packet))


def with_noise(packet):
    third = len(packet) // 3
    return packet[:third] + np.random.default_rng(0).bytes(third) + packet[2 * third :]


@cache
def decoded_by_ffmpeg(data, filters="null", options=""):
    """Return each frame's time in seconds, and all frames as (frames, height, width, 3)."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "video").write_bytes(data)
        log = ffmpeg(
            f"{options} -i video -an -vf {filters},showinfo=checksum=0 -fps_mode passthrough "
            "-pix_fmt rgb24 -f rawvideo frames",
            folder,
        )
        pixels = np.fromfile(Path(folder) / "frames", np.uint8)
    unit = Fraction(re.search(r"config in time_base: (\d+/\d+)", log)[1])
    shown = re.findall(r" pts: *(-?\d+) .* s:(\d+)x(\d+) ", log)
    _, width, height = map(int, shown[0])
    return [int(pts) * unit for pts, _, _ in shown], pixels.reshape(len(shown), height, width, 3)


def nearest_frames(times, start, length, fps):
    """Choose a clip's source frames by plain search. `min` takes the earlier of two equals."""

    def nearest(moment):
        return min(range(len(times)), key=lambda number: abs(times[number] - moment))

    first = times[nearest(times[0] + Fraction(start) / fps)]
    return [nearest(first + Fraction(k) / fps) for k in range(length)]


def cropped(frame, height, width, pixel_aspect=1):
    """Resize a frame with Pillow until it covers these sides, and cut out its centre."""
    shown = round(frame.shape[1] * pixel_aspect), frame.shape[0]
    factor = max(width / shown[0], height / shown[1])
    across, down = round(shown[0] * factor), round(shown[1] * factor)
    whole = np.asarray(Image.fromarray(frame).resize((across, down), Image.Resampling.LANCZOS))
    top, left = (down - height) // 2, (across - width) // 2
    return whole[top : top + height, left : left + width]


def expected_clip(data, start, shape, fps=16, pixel_aspect=1, **decoding):
    """Return the clip of this shape, (frames, height, width, 3), from what ffmpeg decodes."""
    times, frames = decoded_by_ffmpeg(data, **decoding)
    numbers = nearest_frames(times, start, shape[0], fps)
    return np.stack([cropped(frames[number], *shape[1:3], pixel_aspect) for number in numbers])


def levels_apart(clip, other):
    assert clip.shape == other.shape
    return np.abs(clip.astype(int) - other).max()
