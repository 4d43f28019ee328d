# The suite's workloads at other models' sizes. Each entry names a graph of the suite (`from`, by default its own
# name), its new `params` or the new `dims` of its tensors, and attributes of its convolution.
# Layouts stay as they are.
adam_step:
  dims: {p: &weights [3, 2880, 2880], g: *weights, m: *weights, v: *weights}
add_rmsnorm:
  dims: {x: [1, 6001, 5120], residual: [1, 6001, 5120], scale: [1, 1, 5120]}
bias_dropout_add:
  dims: {x: &tokens [1, 9973, 2880], residual: *tokens, mask: *tokens, bias: [1, 1, 2880]}
llama_mlp_decode:
  dims: {x: [1, 5, 5120], scale: [1, 1, 5120], w_gate: &up [1, 5120, 13824], w_up: *up, w_down: [1, 13824, 5120]}
llama_mlp_prefill:
  dims: {x: [1, 1531, 5120], scale: [1, 1, 5120], w_gate: *up, w_up: *up, w_down: [1, 13824, 5120]}
matmul_bias_gelu:
  dims: {a: [1, 6301, 1280], w: [1, 1280, 5120], bias: [1, 1, 5120]}
matmul_decode:
  dims: {a: [1, 7, 13824], w: [1, 13824, 5120]}
matmul_dropout_norm:
  dims: {a: &rows [1, 12289, 768], w: [1, 768, 768], residual: *rows, mask: *rows, bias: [1, 1, 768], scale: [1, 1, 768]}
matmul_square:
  dims: {a: [1, 3001, 2880], w: [1, 2880, 5120]}
rmsnorm_backward:
  dims: {dy: [12007, 5120, 1, 1], x: [12007, 5120, 1, 1], scale: [1, 5120, 1, 1], inv_var: [12007, 1, 1, 1]}
rmsnorm_decode:
  dims: {x: [1, 13, 5120], scale: [1, 1, 5120]}
rmsnorm_train:
  dims: {x: [1, 20011, 2880], scale: [1, 1, 2880]}
rng_mask:
  dims: {mask: *tokens}
scale_bias_relu_wgrad:
  dims: {x: &stage [96, 256, 14, 14], dy: *stage, scale: [1, 256, 1, 1], bias: [1, 256, 1, 1], dw: [256, 256, 3, 3]}
swiglu:
  dims: {gate: [1, 3571, 13824], up: [1, 3571, 13824]}
wgrad_3x3:
  dims: {x: [48, 64, 56, 56], dy: [48, 64, 56, 56], dw: [64, 64, 3, 3]}
wgrad_depthwise_3x3: # MobileNetV2
  from: wgrad_depthwise
  dims: {x: [64, 144, 56, 56], dy: [64, 144, 56, 56], dw: [144, 1, 3, 3]}
  convolution: {pre_padding: [1, 1], post_padding: [1, 1]}
wgrad_depthwise_5x5: # EfficientNet-B0
  from: wgrad_depthwise
  dims: {x: [96, 240, 28, 28], dy: [96, 240, 28, 28], dw: [240, 1, 5, 5]}
  convolution: {pre_padding: [2, 2], post_padding: [2, 2]}
wgrad_stem: # MobileNetV2
  dims: {x: [96, 3, 224, 224], dy: [96, 32, 112, 112], dw: [32, 3, 3, 3]}
  convolution: {pre_padding: [1, 1], post_padding: [1, 1]}

# Whole layers.
llama_decode_qkv_small: # Qwen2.5-0.5B
  from: layers/llama_decode_qkv
  params: {H: 896, HEADS: 14, KV_HEADS: 2, D: 64}
llama_decode_attend_small:
  from: layers/llama_decode_attend
  params: {H: 896, HEADS: 14, KV_HEADS: 2, D: 64, F: 4864, CACHE: 1024}
llama_decode_qkv_batch:
  from: layers/llama_decode_qkv
  params: {B: 8}
llama_decode_attend_batch:
  from: layers/llama_decode_attend
  params: {B: 8, CACHE: 4096}
