# This preset is for Qwen-Image on images of mixed shapes.
image: {size: 1024, crop: bucket, step: 32}
vae: {model: &model Qwen/Qwen-Image}
text:
  - {name: qwen, model: *model, style: qwen-image}
