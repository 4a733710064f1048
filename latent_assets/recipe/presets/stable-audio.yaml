# This preset reproduces EVA's main_cache.py for VGGSound.
audio: {}
vae: {model: stabilityai/stable-audio-open-1.0}
precision: tf32
storage: float16
