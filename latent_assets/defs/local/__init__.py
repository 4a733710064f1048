"""This package runs our own Dagster, for the command line and `la.run`, without telemetry."""
