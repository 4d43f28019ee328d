# The data gradient of a MobileNet's strided depthwise convolution.
io_data_type: BFLOAT16
tensors:
  dy: {dim: [64, 144, 28, 28], layout: channels_last}
  w: {dim: [144, 1, 3, 3], layout: channels_last}
  dx: {dim: [64, 144, 56, 56], layout: channels_last}
nodes:
  - {tag: CONV_DGRAD, padding: [1, 1], stride: [2, 2], inputs: {DY: dy, W: w}, outputs: {DX: dx}}
outputs: [dx]
