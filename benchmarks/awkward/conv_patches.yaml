# A vision transformer's patch embedding.
io_data_type: BFLOAT16
tensors:
  x: {dim: [64, 3, 224, 224], layout: channels_last}
  w: {dim: [768, 3, 16, 16], layout: channels_last}
nodes:
  - {tag: CONV_FPROP, padding: [0, 0], stride: [16, 16], dilation: [1, 1], inputs: {X: x, W: w}, outputs: {Y: y}}
outputs: [y]
