"""Descriptions of GPUs."""

from dataclasses import replace

import pytest

from cudnn_compile.devices import load_target


@pytest.mark.parametrize(
    ("capability", "architecture", "features"),
    [
        (75, "sm_75", ""),
        (80, "sm_80", "mma"),
        (86, "sm_86", "mma"),
        (89, "sm_89", "mma fp8_mma"),
        (90, "sm_90a", "mma fp8_mma tma dependent_launch wgmma"),
        (100, "sm_100", "mma fp8_mma tma dependent_launch"),
        (120, "sm_120", "mma fp8_mma tma dependent_launch"),
    ],
)
def test_features_follow_from_the_compute_capability(capability, architecture, features):
    device = replace(load_target("h100"), capability=capability)
    assert (device.architecture, device.features) == (architecture, frozenset(features.split()))
