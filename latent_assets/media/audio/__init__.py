"""This package decodes a sound file to the waveform that the model sees."""

from latent_assets.media.audio.clips import Target, decoders_in_use, load_clip

__all__ = ["Target", "decoders_in_use", "load_clip"]
