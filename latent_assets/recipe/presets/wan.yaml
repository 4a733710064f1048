# This preset is for Wan 2.1, and for the 14B models of Wan 2.2, which have the same VAE and UMT5.
# The buckets are musubi-tuner's, so a 16:9 video becomes 848x480.
video: {size: 640, crop: musubi, frames: [1, 17, 33, 49, 65, 81], fps: 16}
vae: {model: &model Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
text:
  - {name: umt5, model: *model, style: wan}
