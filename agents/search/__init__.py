"""Search strategies, which propose the candidates to measure."""
