"""These modules run a Dagster of our own, so they may choose its executor and its telemetry."""
