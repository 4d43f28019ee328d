"""The processes that compile, verify and time candidates."""
