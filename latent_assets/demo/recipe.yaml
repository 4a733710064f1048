# The latent-assets demo. Edit it and run it again: only what changed is encoded.
source: images
store: demo.zarr
shard_size: 8
image:
  size: 256
  crop: adm
  flip: true
vae:
  model: builtin:tiny  # a demo model; leave this out to get stabilityai/sd-vae-ft-mse
features: [dinov2-vit-s]
