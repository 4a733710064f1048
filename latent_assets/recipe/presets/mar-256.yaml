# This preset reproduces MAR's and EVA's main_cache.py for images. The checkpoint is the user's to download.
image: {size: 256, crop: adm, flip: true, decode: plain}
vae: {model: kl16.ckpt}
precision: tf32
storage: float32
