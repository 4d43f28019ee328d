"""The ops that fuse into any kernel, as values. A module here registers itself when it is imported."""
