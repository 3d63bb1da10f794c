"""What the networks read of each nest, mostly logarithms in units of the hardware, scaled to lie near 0 to 1."""
