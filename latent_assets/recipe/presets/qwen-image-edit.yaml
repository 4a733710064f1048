# This preset is for Qwen-Image-Edit, whose pipeline resizes each image without cutting it.
image: {size: 1024, crop: whole, step: 32}
controls:
  - {folder: controls, fit: own}
vae: {model: &model Qwen/Qwen-Image-Edit}
text:
  - {name: qwen, model: *model, style: qwen-image-edit}
