"""Whole models and heavy layers through `torch.compile`, against eager PyTorch and Inductor."""
