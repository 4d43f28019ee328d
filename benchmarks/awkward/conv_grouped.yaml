# Groups of eight channels, as in a ResNeXt.
io_data_type: HALF
tensors:
  x: {dim: [32, 256, 28, 28], layout: channels_last}
  w: {dim: [256, 8, 3, 3], layout: channels_last}
nodes:
  - {tag: CONV_FPROP, padding: [1, 1], stride: [1, 1], dilation: [1, 1], inputs: {X: x, W: w}, outputs: {Y: y}}
outputs: [y]
