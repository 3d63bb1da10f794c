"""A schedule as numbers: an analytic estimate of its time, and the features that the networks read."""
