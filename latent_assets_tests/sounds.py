"""Generated sound files."""

import io

import av
import numpy as np
import soundfile


def noise(frames, channels=2, seed=0):
    """(channels, frames)"""
    return np.random.default_rng(seed).uniform(-0.5, 0.5, (channels, frames)).astype(np.float32)


def tones(frequencies, frames, rate):
    """One channel for each frequency."""
    return (0.5 * np.sin(2 * np.pi * np.outer(frequencies, np.arange(frames)) / rate)).astype("f4")


def sound_file(clip, rate=44100, format="WAV", **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, clip.T, rate, format=format, **options)
    return buffer.getvalue()


def video(path, clip, rate=44100, codec="aac", **options):
    """A video with a stereo sound track, or with none."""
    with av.open(str(path), "w", options=options) as file:
        pictures = file.add_stream("mpeg4", rate=1, width=16, height=16)
        track = None if clip is None else file.add_stream(codec, rate=rate, layout="stereo")
        black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        file.mux(pictures.encode(black) + pictures.encode())
        if track:
            frame = av.AudioFrame.from_ndarray(clip, "fltp", "stereo")
            frame.sample_rate, frame.pts = rate, 0
            file.mux(track.encode(frame) + track.encode())
    return path.read_bytes()
