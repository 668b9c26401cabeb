"""NVIDIA's published memory, bandwidth and dense peak rates."""

import re
from dataclasses import dataclass

_PCIE = 15  # GB/s in a collective


@dataclass(frozen=True)
class Gpu:
    reported_name: str  # a pattern for what the driver calls it
    memory_gib: float
    half_tflops: float  # tensor cores, 16-bit inputs, fp32 sums, no sparsity
    single_tflops: float
    memory_gb_per_second: float
    link_gb_per_second: float = _PCIE  # what a collective may reach inside a node: about 80% of NVLink, one way
    has_bf16: bool = True  # and with it flash attention

    def peak_flops(self, precision: str) -> float:
        return 1e12 * (self.single_tflops if precision == "fp32" else self.half_tflops)


GPUS = {
    "t4": Gpu(r"\bT4\b", 15, 65, 8.1, 320, has_bf16=False),
    "v100": Gpu(r"V100-SXM2", 16, 125, 15.7, 900, 120, has_bf16=False),
    "a10": Gpu(r"\bA10\b", 22, 125, 31.2, 600),
    "l4": Gpu(r"\bL4\b", 22, 121, 30.3, 300),
    "l40s": Gpu(r"\bL40S\b", 45, 362, 91.6, 864),
    "rtx3090": Gpu(r"RTX 3090$", 24, 71, 35.6, 936),
    "rtx4090": Gpu(r"RTX 4090$", 24, 165, 82.6, 1008),
    "a100-40gb": Gpu(r"\bA100.*40GB$", 40, 312, 19.5, 1555, 240),
    "a100": Gpu(r"\bA100.*80GB( PCIe)?$", 80, 312, 19.5, 2039, 240),
    "h100-pcie": Gpu(r"\bH100 PCIe$", 80, 756, 51, 2000),
    "h100-nvl": Gpu(r"\bH100 NVL$", 93, 835, 60, 3900),
    "h100": Gpu(r"\bH100 80GB HBM3$", 80, 989, 67, 3350, 360),
    "h200": Gpu(r"\bH200$", 140, 989, 67, 4800, 360),
    "b200": Gpu(r"\bB200$", 179, 2250, 75, 8000, 720),
}


def find_gpu(reported_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if re.search(gpu.reported_name, reported_name)), None)
