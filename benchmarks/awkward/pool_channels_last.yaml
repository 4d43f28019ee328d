# Global average pooling, whose rows interleave in memory.
io_data_type: BFLOAT16
tensors:
  x: {dim: [256, 2048, 7, 7], layout: channels_last}
nodes:
  - {tag: REDUCTION, mode: AVG, axes: [2, 3], inputs: {X: x}, outputs: {Y: y}}
outputs: [y]
