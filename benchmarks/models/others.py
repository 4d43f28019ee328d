"""Whole models that nothing was tuned to, in the form of `workloads.py`: they show how far its gains carry over."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models.workloads import BF16, Call, classifier, encoder, hugging_face, settle_statistics

_GROUPS = 32
_HEAD_SIZE = 64


def prefill(kind, batch, tokens, **config):
    """The logits that follow a prompt."""
    net = hugging_face(kind, use_cache=False, **config).to(BF16)
    ids = torch.randint(net.config.vocab_size, (batch, tokens))
    return Call(lambda m, ids: m.net(input_ids=ids, logits_to_keep=1).logits, net=net), (ids,)


def whisper_encoder(batch, **config):
    """Each input is the spectrogram of 30 seconds."""
    net = hugging_face("WhisperModel", decoder_layers=0, **config).encoder.to(BF16)
    return Call(lambda m, x: m.net(x).last_hidden_state, net=net), (torch.randn(batch, 80, 3000, dtype=BF16),)


def clip(batch, **config):
    """Both towers, and the similarity of each image to each caption."""
    net = hugging_face("CLIPModel", **config).to(BF16)
    text = net.config.text_config
    captions = torch.randint(text.bos_token_id, (batch, text.max_position_embeddings))
    captions[:, -1] = text.eos_token_id
    match = lambda m, images, ids: m.net(pixel_values=images, input_ids=ids).logits_per_image
    return Call(match, net=net), (torch.randn(batch, 3, 224, 224, dtype=BF16), captions)


def efficientnet(batch, **config):
    """With the weights that transformers starts from, the signal dies out, so no result could be checked."""
    module, (images,) = classifier("EfficientNetForImageClassification", batch, **config)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.reset_parameters()
    for block in module.net.efficientnet.encoder.blocks:
        if block.projection.apply_dropout:  # it has a residual
            nn.init.constant_(block.projection.project_bn.weight, 0.05)
    settle_statistics(module.net, images)
    return module, (images,)


class ResidualBlock(nn.Module):
    """Two convolutions, with the embedding of the time step added between them."""

    def __init__(self, inputs, outputs, embedding):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(_GROUPS, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(_GROUPS, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time = nn.Linear(embedding, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(time))[:, :, None, None]
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class PixelAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, channels)
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x):
        pixels = self.norm(x).flatten(2).mT
        q, k, v = self.qkv(pixels).unflatten(-1, (3, -1, _HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(attended).mT.unflatten(2, x.shape[2:])


class UNet(nn.Module):
    """The denoiser of a latent diffusion model. It has a level for each of `widths`, and attention in the middle."""

    def __init__(self, latent_channels, widths):
        super().__init__()
        first, last, embedding = widths[0], widths[-1], 4 * widths[0]
        block, conv = partial(ResidualBlock, embedding=embedding), partial(nn.Conv2d, kernel_size=3, padding=1)
        self.time = nn.Sequential(nn.Linear(first, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        self.stem = conv(latent_channels, first)
        self.down = nn.ModuleList(
            Call(None, first=block(fine, fine), second=block(fine, fine), halve=conv(fine, coarse, stride=2))
            for fine, coarse in pairwise(widths)
        )
        self.middle = Call(None, first=block(last, last), attention=PixelAttention(last), second=block(last, last))
        self.up = nn.ModuleList(
            Call(None, first=block(coarse + fine, fine), second=block(fine, fine))
            for coarse, fine in pairwise(reversed(widths))
        )
        self.head = nn.Sequential(nn.GroupNorm(_GROUPS, first), nn.SiLU(), conv(first, latent_channels))

    def forward(self, latents, steps):
        half = self.stem.out_channels // 2
        angles = steps[:, None] * 1e4 ** -(torch.arange(half, device=steps.device) / half)
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(latents.dtype))
        x, skips = self.stem(latents), []
        for level in self.down:
            skips.append(level.second(level.first(x, time), time))
            x = level.halve(skips[-1])
        x = self.middle.second(self.middle.attention(self.middle.first(x, time)), time)
        for level in self.up:
            x = torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1)
            x = level.second(level.first(x, time), time)
        return self.head(x)


def unet(batch, size, widths):
    latents = torch.randn(batch, 4, size, size, dtype=BF16).contiguous(memory_format=torch.channels_last)
    return UNet(4, widths).to(BF16, memory_format=torch.channels_last), (latents, torch.randint(1000, (batch,)))


QWEN3_06B = dict(
    num_hidden_layers=28,
    hidden_size=1024,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size=3072,
    vocab_size=151936,
    tie_word_embeddings=True,
)
T5_BASE = dict(num_layers=12, d_model=768, num_heads=12, d_ff=3072)
WHISPER_SMALL = dict(encoder_layers=12, d_model=768, encoder_attention_heads=12, encoder_ffn_dim=3072)
EFFICIENTNET_B0 = dict(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)

OTHERS = dict(
    qwen3_06b_prefill=partial(prefill, "Qwen3ForCausalLM", 1, 512, **QWEN3_06B),
    t5_base_encoder_b8=partial(encoder, "T5EncoderModel", 8, 256, **T5_BASE),
    whisper_small_encoder_b4=partial(whisper_encoder, 4, **WHISPER_SMALL),
    clip_base_b16=partial(clip, 16),
    swin_tiny_b32=partial(classifier, "SwinForImageClassification", 32),
    efficientnet_b0_b32=partial(efficientnet, 32, **EFFICIENTNET_B0),
    unet_b4=partial(unet, 4, 64, (128, 256, 512, 512)),
)
