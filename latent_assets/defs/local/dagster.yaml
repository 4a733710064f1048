telemetry:
  enabled: false

nux:
  enabled: false

# One run already fills the machine's cores or its GPUs.
concurrency:
  runs:
    max_concurrent_runs: 1

python_logs:
  managed_python_loggers: [latent_assets]
