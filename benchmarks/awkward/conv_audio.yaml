# One axis of 80 channels, channels first.
io_data_type: HALF
tensors:
  x: {dim: [16, 80, 3000]}
  w: {dim: [512, 80, 3]}
nodes:
  - {tag: CONV_FPROP, padding: [1], stride: [1], dilation: [1], inputs: {X: x, W: w}, outputs: {Y: y}}
outputs: [y]
