# This preset is for Stable Diffusion 3 and 3.5 on images of mixed shapes.
image: {size: 1024, crop: bucket, step: 64}
vae: {model: &model stabilityai/stable-diffusion-3-medium-diffusers}
text:
  - {name: clip-l, model: *model, layer: -2, padded: true}
  - {name: clip-g, model: *model, subfolder: text_encoder_2, layer: -2, padded: true}
  - name: t5
    model: *model
    subfolder: text_encoder_3
    max_length: 256
    padded: true
    low_memory: true
