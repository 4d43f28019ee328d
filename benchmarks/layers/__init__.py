"""Single layers of real models, at their own sizes. Each is named MODEL_LAYER, and a number is its rows or batch."""

from collections.abc import Iterator

from benchmarks.documents import Document
from benchmarks.layers.builders import (
    attention,
    convolution,
    gated_activation,
    gated_mlp,
    linear,
    norm,
    residual_relu,
    softmax,
)

LAYERS: dict[str, Document] = {
    # Rows, inputs, outputs.
    "llama3_8b_qkv_1": linear(1, 4096, 6144),
    "llama3_1b_logits_1": linear(1, 2048, 128256),
    "qwen2_7b_qkv_8": linear(8, 3584, 4608, bias=True),
    "llama3_8b_down_32": linear(32, 14336, 4096, residual=True),
    "llama3_70b_attention_out_64": linear(64, 8192, 8192, residual=True),
    "bert_base_up_128": linear(128, 768, 3072, bias=True, activation="GELU_FWD"),
    "resnet50_classifier_256": linear(256, 2048, 1000, bias=True),
    "llama3_8b_qkv_512": linear(512, 4096, 6144),
    "gpt2_logits_1024": linear(1024, 768, 50257),
    "whisper_large_down_1500": linear(1500, 5120, 1280, bias=True, residual=True),
    "opt_1b_up_2048": linear(2048, 2048, 8192, bias=True, activation="RELU_FWD"),
    "vit_base_qkv_6304": linear(6304, 768, 2304, bias=True),
    "llama3_8b_attention_out_8192": linear(8192, 4096, 4096, residual=True),
    # Rows, hidden size, inner size.
    "llama3_1b_mlp_1": gated_mlp(1, 2048, 8192),
    "qwen2_7b_mlp_64": gated_mlp(64, 3584, 18944),
    "gemma2_2b_mlp_2048": gated_mlp(2048, 2304, 9216, "GELU_APPROX_TANH_FWD"),
    # Batch, channels, image size, filters, filter size.
    "resnet50_stem_32": convolution("FPROP", 32, 3, 224, 64, 7, stride=2, bias_relu=True),
    "resnet50_1x1_32": convolution("FPROP", 32, 1024, 14, 256, 1, bias_relu=True),
    "resnet50_3x3_1": convolution("FPROP", 1, 256, 14, 256, 3, bias_relu=True),
    "resnet50_3x3_strided_32": convolution("FPROP", 32, 128, 56, 128, 3, stride=2, bias_relu=True),
    "stable_diffusion_3x3_2": convolution("FPROP", 2, 320, 64, 320, 3),
    "convnext_tiny_depthwise_32": convolution("FPROP", 32, 96, 56, 96, 7, groups=96),
    "mobilenet_v2_depthwise_strided_64": convolution("FPROP", 64, 96, 112, 96, 3, stride=2, groups=96),
    "resnet50_1x1_dgrad_64": convolution("DGRAD", 64, 64, 56, 256, 1),
    "resnet50_3x3_strided_dgrad_64": convolution("DGRAD", 64, 256, 28, 256, 3, stride=2),
    "stable_diffusion_3x3_dgrad_8": convolution("DGRAD", 8, 320, 64, 320, 3),
    "mobilenet_v2_depthwise_dgrad_64": convolution("DGRAD", 64, 192, 28, 192, 3, groups=192),
    "efficientnet_b0_stem_wgrad_64": convolution("WGRAD", 64, 3, 224, 32, 3, stride=2),
    "resnet50_1x1_wgrad_64": convolution("WGRAD", 64, 512, 28, 128, 1),
    "resnet50_3x3_wgrad_64": convolution("WGRAD", 64, 512, 7, 512, 3),
    "resnet18_3x3_strided_wgrad_64": convolution("WGRAD", 64, 64, 56, 128, 3, stride=2),
    "convnext_tiny_depthwise_wgrad_64": convolution("WGRAD", 64, 384, 14, 384, 7, groups=384),
    # Batch, heads, key heads, queries, keys, head size.
    "llama3_8b_attention_prefill_1": attention(1, 32, 8, 2048, 2048, 128, causal=True),
    "gpt2_attention_prefill_8": attention(8, 12, 12, 1024, 1024, 64, causal=True),
    "bert_base_attention_32": attention(32, 12, 12, 128, 128, 64),
    "vit_base_attention_32": attention(32, 12, 12, 197, 197, 64),
    "llama3_8b_attention_decode_1": attention(1, 32, 8, 1, 4096, 128, lengths=True),
    "qwen2_7b_attention_decode_32": attention(32, 28, 4, 1, 2048, 128, lengths=True),
    # Rows, width.
    "llama3_8b_rms_norm_1": norm("RMS_NORM", 1, 4096),
    "qwen2_7b_add_rms_norm_4096": norm("RMS_NORM", 4096, 3584, residual=True),
    "bert_base_add_layer_norm_4096": norm("LAYER_NORM", 4096, 768, residual=True),
    "convnext_tiny_layer_norm_100352": norm("LAYER_NORM", 100352, 96),
    "llama3_8b_softmax_32": softmax(32, 128256),
    "resnet50_softmax_256": softmax(256, 1000),
    "gemma2_2b_gated_gelu_2048": gated_activation(2048, 9216, "GELU_APPROX_TANH_FWD"),
    # Batch, channels, image size.
    "resnet50_residual_relu_64": residual_relu(64, 256, 56),
}


def documents() -> Iterator[Document]:
    for name, layer in LAYERS.items():
        yield {"name": name, **layer}
