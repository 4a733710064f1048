# This preset reproduces k-diffusion's imagenet_vae_loading.py.
# Zarr has no bfloat16, but float16 has three more bits of precision.
image: {size: 512, crop: bicubic, decode: plain}
vae:
  model: stabilityai/stable-diffusion-xl-base-0.9
  assumed_scaling_factor: 0.13025
  cast_pixels_first: true
precision: bfloat16
storage: float16
