load_from:
  - python_module:
      module_name: latent_assets.defs.ui
      location_name: latent_assets
