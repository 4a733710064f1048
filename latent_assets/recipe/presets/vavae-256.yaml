# This preset reproduces LightningDiT's extract_features.py. The checkpoint is the user's to download.
# VA-VAE has no scale of its own, since its trainer normalises each channel by the dataset's statistics.
image: {size: 256, crop: adm, flip: true, decode: plain}
vae: {model: vavae-imagenet256-f16d32-dinov2.pt, scaling_factor: 1.0}
precision: tf32
storage: float32
