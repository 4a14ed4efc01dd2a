"""The data sheets that `cost.gpu` names."""

from typing import Annotated, Literal

from msgspec import Meta

from cluster.protocol.workload import Count, Section

Figure = Annotated[float, Meta(ge=0.1, le=1e6)]
GpuName = Literal["a100", "h100", "h200", "b200", "b300", "gb200", "gb300", "l40s", "rtx4090"]


class Gpu(Section, frozen=True, kw_only=True, omit_defaults=True):
    memory_gib: Figure
    memory_gb_s: Figure
    tflops: Figure  # 16-bit, without sparsity
    interconnect_gb_s: Figure  # to the other GPUs of its node, in one direction
    fp8_tflops: Figure | None = None
    fp4_tflops: Figure | None = None
    gpus_per_node: Count = 8  # that the interconnect joins, so a whole NVL72 rack is one node
    network_gb_s: Figure = 50  # of each GPU, to other nodes


# Memory is taken at what the driver leaves of it.
GPUS: dict[GpuName, Gpu] = {
    "a100": Gpu(memory_gib=80, memory_gb_s=2039, tflops=312, interconnect_gb_s=300, network_gb_s=25),
    "h100": Gpu(memory_gib=80, memory_gb_s=3350, tflops=989, interconnect_gb_s=450, fp8_tflops=1979),
    "h200": Gpu(memory_gib=140, memory_gb_s=4800, tflops=989, interconnect_gb_s=450, fp8_tflops=1979),
    "b200": Gpu(memory_gib=179, memory_gb_s=8000, tflops=2250, interconnect_gb_s=900, fp8_tflops=4500,
                fp4_tflops=9000),
    "b300": Gpu(memory_gib=268, memory_gb_s=8000, tflops=2250, interconnect_gb_s=900, fp8_tflops=4500,
                fp4_tflops=14_000, network_gb_s=100),
    "gb200": Gpu(memory_gib=185, memory_gb_s=8000, tflops=2500, interconnect_gb_s=900, fp8_tflops=5000,
                 fp4_tflops=10_000, gpus_per_node=72),
    "gb300": Gpu(memory_gib=277, memory_gb_s=8000, tflops=2500, interconnect_gb_s=900, fp8_tflops=5000,
                 fp4_tflops=15_000, gpus_per_node=72, network_gb_s=100),
    "l40s": Gpu(memory_gib=45, memory_gb_s=864, tflops=362, interconnect_gb_s=32, fp8_tflops=733),
    "rtx4090": Gpu(memory_gib=24, memory_gb_s=1008, tflops=165, interconnect_gb_s=32, fp8_tflops=330),
}  # fmt: skip
