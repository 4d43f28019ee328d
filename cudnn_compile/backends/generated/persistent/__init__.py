"""The persistent kernel, which runs the kernels of many small steps in one launch. docs/persistent.md describes it."""

FAMILY = "persistent"
