"""What users name a workload by: spec strings, families, suites and traced functions. Only `tracing` imports torch."""
