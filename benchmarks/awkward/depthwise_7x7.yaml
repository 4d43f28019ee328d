# ConvNeXt's first depthwise convolution.
io_data_type: BFLOAT16
tensors:
  x: {dim: [32, 96, 56, 56], layout: channels_last}
  w: {dim: [96, 1, 7, 7], layout: channels_last}
  bias: {dim: [1, 96, 1, 1]}
nodes:
  - {tag: CONV_FPROP, padding: [3, 3], stride: [1, 1], inputs: {X: x, W: w}, outputs: {Y: sums}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: sums, IN_1: bias}, outputs: {OUT_0: y}}
outputs: [y]
