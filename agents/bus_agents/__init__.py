"""Ready-made agents, built on the bus's public names."""
