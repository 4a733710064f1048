source: photos
store: codes.zarr
image: {size: 128}
vae:
  factory: patch_tokenizer:load   # the function `load` in patch_tokenizer.py, beside this file
  args: {path: codebook.pt}
  files: [codebook.pt]            # a change to this file encodes everything again
