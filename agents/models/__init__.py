"""The policy and cost model networks, and their weights."""
