"""The search for the fastest right way to run each region."""
