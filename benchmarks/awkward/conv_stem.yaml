# A ResNet's first layer: three channels.
io_data_type: HALF
tensors:
  x: {dim: [64, 3, 224, 224], layout: channels_last}
  w: {dim: [64, 3, 7, 7], layout: channels_last}
nodes:
  - {tag: CONV_FPROP, padding: [3, 3], stride: [2, 2], dilation: [1, 1], inputs: {X: x, W: w}, outputs: {Y: y}}
outputs: [y]
