# This preset is for FLUX.1 on images of mixed shapes. Its dev and schnell models share one VAE.
image: {size: 1024, crop: bucket, step: 64}
vae: {model: black-forest-labs/FLUX.1-schnell}
