# This preset is for FLUX.2 klein on images of mixed shapes. `preset_model` can name the 9B model.
image: {size: 1024, crop: bucket, step: 32}
vae: {model: &model black-forest-labs/FLUX.2-klein-base-4B}
text:
  - {name: qwen, model: *model, style: flux2-klein}
