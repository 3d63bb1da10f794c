"""The torch.compile back end. A graph is recorded, marked, laid out, fused and tuned, and a plan runs it."""
