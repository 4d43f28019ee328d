# A very large depthwise filter, as in RepLKNet.
io_data_type: BFLOAT16
tensors:
  x: {dim: [16, 256, 28, 28], layout: row_major}
  w: {dim: [256, 1, 31, 31], layout: row_major}
  bias: {dim: [1, 256, 1, 1]}
nodes:
  - {tag: CONV_FPROP, padding: [15, 15], stride: [1, 1], inputs: {X: x, W: w}, outputs: {Y: sums}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: sums, IN_1: bias}, outputs: {OUT_0: y}}
outputs: [y]
