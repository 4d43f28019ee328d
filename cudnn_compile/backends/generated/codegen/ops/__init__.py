"""Each op family as CUDA. A module here registers itself when it is imported."""
