"""From PyTorch's operators to the operator library's."""
