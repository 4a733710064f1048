source: photos
store: large.zarr
image: {size: 128}
vae: {model: "builtin:tiny"}
schedule: "0 2 * * *"
