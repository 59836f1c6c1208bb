"""`monitor`: the wrapper, the way from the devices to the host, and what the host then does."""
