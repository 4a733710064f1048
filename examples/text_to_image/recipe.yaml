source: images
store: images.zarr
captions: {several: all}  # Each line of a caption file is a caption.
image: {size: 128, crop: bucket}
vae:
  model: builtin:tiny  # This is a demo model. Leave the line out to get stabilityai/sd-vae-ft-mse.
text:
  - {name: t5, model: google-t5/t5-small, max_length: 32}
