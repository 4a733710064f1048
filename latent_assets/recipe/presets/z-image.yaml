# This preset is for Z-Image on images of mixed shapes.
image: {size: 1024, crop: bucket, step: 32}
vae: {model: &model Tongyi-MAI/Z-Image-Turbo}
text:
  - {name: qwen, model: *model, style: z-image}
