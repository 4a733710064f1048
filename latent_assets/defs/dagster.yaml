telemetry:
  enabled: false

# One run already fills the machine's cores or its GPU.
concurrency:
  runs:
    max_concurrent_runs: 1

python_logs:
  managed_python_loggers: [latent_assets]
