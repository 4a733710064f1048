# This preset is for SDXL on images of mixed shapes. Its UNet is used to sides that are multiples of 64.
image: {size: 1024, crop: bucket, step: 64}
vae: {model: stabilityai/stable-diffusion-xl-base-1.0, assumed_scaling_factor: 0.13025}
