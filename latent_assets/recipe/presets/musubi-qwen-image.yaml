# This preset reproduces the caches of musubi-tuner for Qwen-Image, with `enable_bucket`.
image: {size: 1024, crop: musubi, decode: plain}
vae: {model: &model Qwen/Qwen-Image}
text:
  - {name: qwen, model: *model, style: qwen-image, max_length: 1024}
