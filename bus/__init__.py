"""Agent Bus."""
