# A 3x3 convolution of ResNet-50 on one image.
io_data_type: BFLOAT16
tensors:
  x: {dim: [1, 256, 14, 14], layout: channels_last}
  w: {dim: [256, 256, 3, 3], layout: channels_last}
  bias: {dim: [1, 256, 1, 1]}
nodes:
  - {tag: CONV_FPROP, padding: [1, 1], stride: [1, 1], inputs: {X: x, W: w}, outputs: {Y: sums}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: sums, IN_1: bias}, outputs: {OUT_0: y}}
outputs: [y]
