# This preset reproduces encode_latents.py for SA-1B's tar archives.
image: {size: 1024, crop: bilinear, decode: plain}
vae: {model: stabilityai/stable-diffusion-xl-base-1.0, assumed_scaling_factor: 0.13025}
precision: tf32
storage: float16
