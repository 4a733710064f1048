# This preset reproduces the caches of musubi-tuner for Qwen-Image-Edit, which takes one control image.
# As in the trainer, a control is cut to its target's bucket, and the text encoder sees it at 384 px.
image: {size: 1024, crop: musubi, decode: plain}
controls:
  - {folder: controls, fit: target}
vae: {model: &model Qwen/Qwen-Image-Edit}
text:
  - name: qwen
    model: *model
    style: qwen-image-edit
    control_image: {size: 384, crop: musubi, buckets: control}
    image_positions: grid
