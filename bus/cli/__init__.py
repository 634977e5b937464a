"""The bus command."""
