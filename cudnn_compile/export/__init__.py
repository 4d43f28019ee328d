"""Plans for programs that have no Python: as C source, or as a blob for cudnn-frontend."""
