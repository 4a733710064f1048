source: photos
store: small.zarr
image: {size: 64}
vae: {model: "builtin:tiny"}
schedule: "0 2 * * *"
