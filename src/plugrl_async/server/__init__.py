"""The policy server: a real PlugRL server for trying, testing and small-scale training."""
