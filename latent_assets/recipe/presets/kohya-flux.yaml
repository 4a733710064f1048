# This preset reproduces the caches of sd-scripts for FLUX.1-dev, with `--max_bucket_reso 2048`.
repeats: true
captions: {several: first_line}
image: {size: 1024, crop: kohya, max_side: 2048, decode: plain}
vae: {model: &model black-forest-labs/FLUX.1-dev, scaling_factor: 0.3611, shift_factor: 0.1159}
text:
  - {name: clip, model: *model, style: kohya-clip, max_length: 77, projection: false}
  - {name: t5, model: *model, subfolder: text_encoder_2, max_length: 512, padded: true, text_mask: true, low_memory: true}
storage: float32
