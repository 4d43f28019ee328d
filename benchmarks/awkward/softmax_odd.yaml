# A softmax over a vocabulary of odd size.
io_data_type: BFLOAT16
tensors:
  x: {dim: [1024, 50257]}
nodes:
  - {tag: SOFTMAX, axis: 1, inputs: {X: x}, outputs: {Y: y}}
outputs: [y]
