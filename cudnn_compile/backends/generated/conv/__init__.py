"""Convolutions in all three directions."""
