"""Training runs: measuring, learning from the records, and evaluating on held-out workloads."""
