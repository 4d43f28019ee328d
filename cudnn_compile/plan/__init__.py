"""Compiled work as data, and the file that holds it."""
