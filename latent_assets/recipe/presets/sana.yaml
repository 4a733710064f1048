# This preset is for Sana on images of mixed shapes. Its autoencoder downsamples by 32.
image: {size: 1024, crop: bucket, step: 32}
vae: {model: &model Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers}
text:
  - {name: gemma, model: *model, style: sana}
