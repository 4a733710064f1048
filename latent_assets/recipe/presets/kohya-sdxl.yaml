# This preset reproduces the caches of sd-scripts for SDXL, with `--max_bucket_reso 2048`.
repeats: true
captions: {several: first_line}
image: {size: 1024, crop: kohya, max_side: 2048, decode: plain}
vae: {model: &model stabilityai/stable-diffusion-xl-base-1.0, assumed_scaling_factor: 0.13025}
text:
  - {name: clip-l, model: *model, style: kohya-clip, max_length: 77, layer: -2, padded: true}
  - {name: clip-g, model: *model, subfolder: text_encoder_2, style: kohya-clip, max_length: 77, layer: -2, padded: true, projection: true}
# This VAE's posterior is narrower than the rounding of float16.
precision: tf32
storage: float32
