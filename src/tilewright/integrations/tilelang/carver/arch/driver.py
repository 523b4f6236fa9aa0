"""Queries of the GPU."""

import torch

from tilewright.compiler.targets import Target
from tilewright.kernels.core.device import Machine
from tilewright.runtime import driver


def get_num_sms(device_id: int | None = None) -> int:
    if Target.parse("cuda").kind != "cuda":
        return Machine.find("sim", torch.device("cpu")).sms
    driver.require_gpu()
    return driver.multiprocessors(driver.current_device() if device_id is None else device_id)
