# A block of MobileNetV2: 1x1, depthwise and 1x1.
io_data_type: BFLOAT16
tensors:
  x: {dim: [64, 24, 56, 56], layout: channels_last}
  w1: {dim: [144, 24, 1, 1], layout: channels_last}
  scale1: {dim: [1, 144, 1, 1], data_type: FLOAT}
  shift1: {dim: [1, 144, 1, 1], data_type: FLOAT}
  w2: {dim: [144, 1, 3, 3], layout: channels_last}
  scale2: {dim: [1, 144, 1, 1], data_type: FLOAT}
  shift2: {dim: [1, 144, 1, 1], data_type: FLOAT}
  w3: {dim: [24, 144, 1, 1], layout: channels_last}
  scale3: {dim: [1, 24, 1, 1], data_type: FLOAT}
  shift3: {dim: [1, 24, 1, 1], data_type: FLOAT}
nodes:
  - {tag: CONV_FPROP, inputs: {X: x, W: w1}, outputs: {Y: sums1}}
  - {tag: POINTWISE, mode: MUL, inputs: {IN_0: sums1, IN_1: scale1}, outputs: {OUT_0: scaled1}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: scaled1, IN_1: shift1}, outputs: {OUT_0: normed1}}
  - {tag: POINTWISE, mode: RELU_FWD, relu_upper_clip: 6, inputs: {IN_0: normed1}, outputs: {OUT_0: active1}}
  - {tag: CONV_FPROP, padding: [1, 1], stride: [1, 1], inputs: {X: active1, W: w2}, outputs: {Y: sums2}}
  - {tag: POINTWISE, mode: MUL, inputs: {IN_0: sums2, IN_1: scale2}, outputs: {OUT_0: scaled2}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: scaled2, IN_1: shift2}, outputs: {OUT_0: normed2}}
  - {tag: POINTWISE, mode: RELU_FWD, relu_upper_clip: 6, inputs: {IN_0: normed2}, outputs: {OUT_0: active2}}
  - {tag: CONV_FPROP, inputs: {X: active2, W: w3}, outputs: {Y: sums3}}
  - {tag: POINTWISE, mode: MUL, inputs: {IN_0: sums3, IN_1: scale3}, outputs: {OUT_0: scaled3}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: scaled3, IN_1: shift3}, outputs: {OUT_0: normed3}}
  - {tag: POINTWISE, mode: ADD, inputs: {IN_0: normed3, IN_1: x}, outputs: {OUT_0: y}}
outputs: [y]
