"""What the driver is asked for when a kernel's TMA descriptors are made."""

from unittest import mock

import pytest

from cudnn_compile.plan.steps import KernelLaunch, TensorMap


@pytest.mark.parametrize(("element_bytes", "data_type"), [(1, "UINT8"), (2, "UINT16"), (4, "UINT32")])
def test_a_tensor_map_is_encoded_in_its_own_elements(element_bytes, data_type, libraries, monkeypatch):
    from cudnn_compile.cuda import driver
    from cudnn_compile.runtime.kernel_loader import KernelLoader

    encode = mock.Mock(return_value=(0, driver.cu.CUtensorMap()))
    monkeypatch.setattr(driver.cu, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(driver, "Module", mock.Mock())
    monkeypatch.setattr(driver, "Kernel", lambda *_: mock.Mock(prepare=lambda *_: (None, None)))
    tiling = TensorMap((256, 64), (256 * element_bytes,), (128 // element_bytes, 8), (1, 1), element_bytes)
    launch, loader = KernelLaunch("k", 1, 32, (), (), maps=(("a", tiling),)), KernelLoader(None)
    loader.load(launch)
    loader.prepare(launch, {"a": 4096}, {}, 0)
    asked, rank, address, dim, _, box, *_ = encode.call_args.args
    assert (asked.name, rank, address) == (f"CU_TENSOR_MAP_DATA_TYPE_{data_type}", 2, 4096)
    assert (tuple(map(int, dim)), tuple(map(int, box))) == (tiling.dim, tiling.box)
