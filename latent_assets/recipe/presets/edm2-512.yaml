# This preset reproduces edm2's dataset_tool.py. Its normalisation holds only for this VAE and this pixel range.
image: {size: 512, crop: adm, decode: plain}
vae:
  model: stabilityai/sd-vae-ft-mse
  pixel_range: [0, 1]
  latents_mean: [5.81, 3.25, 0.12, -2.15]
  latents_std: [4.17, 4.62, 3.71, 3.28]
  scaling_factor: 0.5
precision: tf32
storage: float32
