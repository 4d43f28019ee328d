"""Small random copies of transformers' architectures, with inputs for them."""

import torch
import transformers

TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
VISION = {key: value for key, value in TEXT.items() if key != "vocab_size"} | {"image_size": 16, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "use_cache": False, "pad_token_id": 0} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
WAVEFORM = TEXT | {
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}


def text():
    mask = torch.ones(2, 7, dtype=torch.int64)
    mask[1, 5:] = 0
    return {"input_ids": torch.randint(3, 50, (2, 7)), "attention_mask": mask}


def two_texts():
    return text() | {"decoder_input_ids": torch.randint(3, 50, (2, 5))}


def image():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


def waveform():
    return {"input_values": torch.randn(2, 100)}


def spectrogram():
    return {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(3, 50, (2, 5))}


# The model's class: its inputs and its configuration.
ARCHITECTURES = {
    "BertModel": (text, TEXT),
    "RobertaModel": (text, TEXT),
    "DebertaV2Model": (text, TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "GPT2LMHeadModel": (text, {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "use_cache": False}),
    "LlamaForCausalLM": (text, DECODER),
    "Gemma2Model": (text, DECODER | {"sliding_window": 4}),
    "MixtralModel": (text, DECODER | {"num_local_experts": 4}),
    "Llama4TextModel": (text, DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 24}),
    "Mamba2Model": (
        text,
        {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 8, "n_groups": 1}
        | {"state_size": 4, "chunk_size": 4, "use_cache": False},
    ),
    "GPTNeoXModel": (text, TEXT | {"use_cache": False}),
    "BloomModel": (text, {"vocab_size": 50, "hidden_size": 16, "n_layer": 1, "n_head": 2, "use_cache": False}),
    "T5Model": (
        two_texts,
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "use_cache": False},
    ),
    "BartModel": (two_texts, SEQ2SEQ),
    "ViTModel": (image, VISION),
    "SwinModel": (
        image,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "ResNetModel": (image, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "ConvNextModel": (image, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "Dinov2Model": (image, VISION | {"image_size": 24}),
    "Wav2Vec2Model": (waveform, WAVEFORM),
    "WhisperModel": (spectrogram, SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10}),
}


def build(name, inputs, settings):
    """The model and its inputs. No parameter keeps a default of 0 or 1, which would hide a missing operation."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model, inputs()
