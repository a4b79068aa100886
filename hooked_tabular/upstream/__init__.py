"""The publishers' own code, run beside ours. Their packages are imported only when needed."""
