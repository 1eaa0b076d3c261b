"""Compiles for H100s that are not there, and models the time of the result. It needs `pip install ".[cuda13]"`.

Memory and kernel counts are the compiler's own. The time is a model: each kernel takes the longest of its bytes at
3 TB/s, its matrix arithmetic at 80% of the data sheet's peak, and two microseconds. It knows nothing of caches, of how
well a small matmul fills the chip, or of the network. A loop of unknown length counts once.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.experimental import topologies

# Matmuls are left to cuBLAS, whose calls state their arithmetic. XLA would otherwise time its own on a real GPU.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

_CHIP = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_BANDWIDTH, _LAUNCH_SECONDS = 3e12, 2e-6
_TF32_PEAK, _HALF_PEAK, _FULL_PEAK = 390e12, 790e12, 55e12

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_NO_KERNEL |= {"after-all", "add-dependency", "opt-barrier"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_MOVES = {"slice", "dynamic-slice", "dynamic-update-slice", "copy", "transpose", "concatenate", "broadcast", "pad"}
_COLLECTIVES = ("all-", "reduce-scatter", "collective-", "async-")

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(
    r" +(ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>,.*)?"
)
_ARRAY = re.compile(r"(?P<element>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sides>[\d,]*)\]")
_NAME = re.compile(r"%([^\s,}]+)")


@functools.cache  # devices of two descriptions cannot be mixed
def devices(count: int) -> list[Any]:
    chip = " ".join(f"{name}: {value}" for name, value in _CHIP.items())
    config = f'gpu_device_info {{ {chip} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'
    config += ' device_description_str: "NVIDIA H100 80GB HBM3"'
    return topologies.get_topology_desc("h100", "cuda", target_config=config, topology=f"1x1x{count}").devices


class _Array(NamedTuple):
    element: str
    shape: list[int]
    size: float  # in bytes


class _Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[_Array]
    operands: list["_Instruction"]
    attributes: str

    @property
    def size(self) -> float:
        return sum(array.size for array in self.results)

    @property
    def origin(self) -> "_Instruction":
        return self.operands[0].origin if self.opcode == "bitcast" else self

    def callee(self, attribute: str) -> str:
        return _NAME.findall(self.attributes.partition(f" {attribute}=")[2])[0]


class Kernel(NamedTuple):
    kind: str
    launches: int
    moved: float  # bytes, in one launch
    flop: float = 0
    peak: float = math.inf

    @property
    def seconds(self) -> float:
        return self.launches * max(self.moved / _BANDWIDTH, self.flop / self.peak, _LAUNCH_SECONDS)


_Module = dict[str, dict[str, _Instruction]]


def _array(found: re.Match[str]) -> _Array:
    shape = [int(side) for side in re.findall(r"\d+", found["sides"])]
    return _Array(found["element"], shape, math.prod(shape) * int(found["bits"] or 8) / 8)


def _read(text: str) -> _Module:
    module: _Module = {}
    for line in text.splitlines():
        if opening := _COMPUTATION.fullmatch(line):
            known = module.setdefault("" if opening["entry"] else opening["name"], {})
        elif found := _INSTRUCTION.fullmatch(line):
            operands = [known[name] for name in _NAME.findall(found["operands"])]
            results = list(map(_array, _ARRAY.finditer(found["type"])))
            attributes = found["attributes"] or ""
            known[found["name"]] = _Instruction(found["name"], found["opcode"], results, operands, attributes)
    return module


def _written(result: _Instruction) -> float:
    """An update in place writes only what it changes."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    return result.operands[_UPDATE_OPERAND[result.opcode]].size if result.opcode in _UPDATE_OPERAND else result.size


def _fused(body: list[_Instruction], launches: int) -> Kernel:
    wanted: Counter[str] = Counter()
    for reader in (each for each in body if each.opcode != "bitcast"):
        sources = {operand.origin.name: operand.origin.size for operand in reader.operands}
        if reader.opcode in _UPDATE_OPERAND:
            sources.pop(reader.operands[0].origin.name)
        wanted.update(dict.fromkeys(sources, reader.size) if reader.opcode in _READS_A_PART else sources)
    read = sum(min(each.size, wanted[each.name]) for each in body if each.opcode == "parameter")
    computes = any(each.size > 64 and each.opcode not in _MOVES | _NO_KERNEL for each in body)
    return Kernel("elementwise" if computes else "copies", launches, read + _written(body[-1]))


def _product(call: _Instruction, launches: int) -> Kernel:
    left, result = call.operands[0].results[0], call.results[0]
    summed = call.attributes.partition('"lhs_contracting_dimensions":[')[2].partition("]")[0]
    flop = 2 * math.prod(result.shape) * math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", summed))
    is_tf32 = left.element == "f32" and "HIGHEST" not in call.attributes
    peak = _HALF_PEAK if left.element in ("bf16", "f16") else _TF32_PEAK if is_tf32 else _FULL_PEAK
    return Kernel("products", launches, result.size + sum(operand.size for operand in call.operands), flop, peak)


def _kernels(module: _Module, name: str, launches: int) -> Iterator[Kernel]:
    for each in module[name].values():
        read = sum(operand.size for operand in each.operands)
        match each.opcode:
            case "while":
                trips = re.search(r"known_trip_count\W+n\W+(\d+)", each.attributes)
                yield from _kernels(module, each.callee("body"), launches * int(trips[1] if trips else 1))
            case "call":
                yield from _kernels(module, each.callee("to_apply"), launches)
            case "conditional":
                yield from _kernels(module, _NAME.findall(each.attributes)[-1], launches)
            case "fusion":
                yield _fused(list(module[each.callee("calls")].values()), launches)
            case "custom-call" if "cublas" in each.attributes:
                yield _product(each, launches)
            case opcode if opcode.startswith(_COLLECTIVES):
                yield from [] if opcode.endswith("-done") else [Kernel("collectives", launches, read)]
            case opcode if opcode not in _NO_KERNEL:
                yield Kernel("copies" if opcode.startswith("copy") else "other", launches, read + each.size)


def model(text: str) -> dict[str, Any]:
    """Of a compiled program's HLO."""
    kernels = list(_kernels(_read(text), "", 1))
    by_kind: Counter[str] = Counter()
    for kernel in kernels:
        by_kind[kernel.kind] += 1e3 * kernel.seconds
    return {
        "modelled_ms": round(by_kind.total(), 2),
        "modelled_ms_by_kind": {kind: round(ms, 2) for kind, ms in by_kind.items()},
        "kernels": sum(kernel.launches for kernel in kernels),
        "collectives": sum(kernel.launches for kernel in kernels if kernel.kind == "collectives"),
        "flop": sum(kernel.launches * kernel.flop for kernel in kernels),
    }
