"""Checking a candidate's results on the GPU against reference evaluations."""
