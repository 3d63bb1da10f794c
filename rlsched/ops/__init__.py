"""The operator library: elementwise operators, reductions, products, convolutions, pooling and shapes, as stages."""
