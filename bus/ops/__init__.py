"""What operators read from the broker."""
