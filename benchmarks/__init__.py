"""Measurements and long trials. They run from a checkout, and are not installed."""
