# This preset reproduces REPA's preprocessing and ERW's extract_latent.py, at 512 px.
image: {size: 512, crop: adm, decode: plain}
vae: {model: stabilityai/sd-vae-ft-mse}
features: [dinov2-vit-b]
precision: tf32
storage: float32
