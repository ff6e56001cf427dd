"""The cost model. None of its times is a measurement. docs/planning.md has the sources, and the fit's errors."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from ...architectures import Gpu
from ...epilogue import Epilogue, Expr
from ...epilogue.results import trees_of
from ...epilogue.tree import STATISTICS
from ...layouts.arithmetic import ceil_div
from ...layouts.im2col import pixels_read
from ...layouts.slots import Slots
from ...problems import ConvProblem
from ...problems.tasks import Forward, InputGradient, Product, Task
from ...problems.tensor_type import DTYPE_BYTES
from ...specs.gemm import GemmSpec
from ...specs.mainloops import WARPGROUP, WarpMma
from ...specs.statistics import BLOCK_ROWS, SLOTS_IN_FLIGHT, planes
from ..plans import Plan
from ..region import Region
from ..statistics import MergeShape
from .configurations import Configuration, multicasts
from .lowering import Lowering
from .tiling import Tiling

SHARED_BYTES_PER_CYCLE = 128  # per SM: 32 banks of 4 bytes
MIN_ROW_BYTES = 64  # narrower TMA rows are charged as this wide; DeepGEMM rejects them as slow
PRODUCER_STEP_CYCLES = 64  # about 32 instructions in the SASS, on the uniform datapath at two cycles each
PRODUCER_BOX_CYCLES = 16  # about 8 more for each box
PRODUCER_AXIS_CYCLES = 36  # and 18 for each axis of the im2col view
CONSUMER_STEP_CYCLES = 100  # about 50 instructions around a step's wgmmas, likewise
MEMORY_LATENCY_CYCLES = 600  # assumed; a gathered step waits for one, and so does a tile's first
FENCE_CYCLES = 100  # assumed: a proxy fence and the barrier after it, for each chunk and each step of fragments
CLUSTER_CYCLES = 400  # assumed: the cluster's barrier, and its drain at the end
SINGLE_BUFFER_PENALTY = 1.2  # assumed: MMAs wait for fragments that a second buffer would have prefetched
SPLIT_SECONDS = 1e-6  # assumed: partial sums must reach L2, and are read back one split after another
# From the SASS, for each element. A plane of statistics takes two, and then each band of chunks has its own overhead.
PLANE_INSTRUCTIONS, STAGED_BAND_INSTRUCTIONS, EXCHANGED_PLANE_INSTRUCTIONS = 2, 140, 90
NORM_INSTRUCTIONS = 5  # for each element: rounding it, and two passes over its row
PLANAR_INSTRUCTIONS = 7  # more, roughly, in the SASS, for each element stored to a plane or read from one
SECTOR_BYTES = 32
SHARED_SECTOR_PENALTY = 2  # assumed: L2 merges the parts of a sector that the phases write from several SMs
OVERLAP_LOSS = 0.1  # of two activities that overlap, this share of the shorter is not hidden
_BELOW_ROUNDING = 1 - 1e-9
SLOW_INSTRUCTIONS = 8  # for a transcendental function, a quotient or a power
_SLOW = ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "normal_cdf")


def instructions_of(node: Expr) -> int:
    """A node's rough SASS instruction count per element. Of the leaves, only an operand costs one, to convert it."""
    if node.op in (*_SLOW, "div", "pow"):
        return SLOW_INSTRUCTIONS
    return 1 if node.args or node.op == "operand" else 0


@lru_cache(maxsize=256)
def element_instructions(trees: Epilogue) -> int:
    """The trees' instructions per element. Work on a norm's statistics alone is free: it is done once per row."""
    nodes = {node for expr in trees for node in expr.nodes()}
    return sum(instructions_of(node) for node in nodes if not _is_of_statistics(node))


def _is_of_statistics(node: Expr) -> bool:
    leaves = [leaf for leaf in node.nodes() if not leaf.args and leaf.op not in ("constant", "scalar")]
    return bool(leaves) and all(leaf in STATISTICS for leaf in leaves)


def statistics_instructions(spec: GemmSpec) -> float:
    """The instructions that statistics add per element, for each sample that its band touches."""
    count, band = planes(spec.statistics), spec.statistics_rows * spec.statistics_columns / WARPGROUP
    overhead = EXCHANGED_PLANE_INSTRUCTIONS * count if spec.staged_statistic is None else STAGED_BAND_INSTRUCTIONS
    return PLANE_INSTRUCTIONS * count + overhead / band


@lru_cache(maxsize=1024)
def merge_seconds(slots: Slots, channels: int, group: int, values: int, gpu: Gpu) -> float:
    """The time to write the slots, with `values` floats per channel, and to run the launches that merge them."""
    shapes, slot_bytes = MergeShape.launches(slots.most_per_sample, channels, group), 4 * values * channels
    trips = sum(shape.trips for shape in shapes) + 1  # the last is for the operands
    # A CTA's loads are scattered over the slots, and are assumed to go at one 32-byte sector a cycle.
    sectors = sum(shape.trips * shape.depth * SLOTS_IN_FLIGHT * values * ceil_div(shape.lanes, 8) for shape in shapes)
    waiting = (trips * MEMORY_LATENCY_CYCLES + sectors) / gpu.rates.clock_hz
    return len(shapes) * gpu.rates.launch_seconds + waiting + transfer_seconds(2 * slots.used * slot_bytes, gpu)


class StepFloor(NamedTuple):
    """The fewest cycles that a K step of one tile takes, at any size and with any multicast."""

    math: float
    load: float  # of one SM
    l2: float  # of all of L2, which the tiles share


class GemmCost:
    """Seconds for one lowering, under any configuration."""

    def __init__(self, lowering: Lowering, gpu: Gpu) -> None:
        contraction = lowering.contraction
        self.lowering, self.gpu = lowering, gpu
        results, terms = contraction.typed_epilogue, (each.expression for each in contraction.statistics)
        # Rounding and storing a result takes about one instruction an element.
        self.instructions = len(results) + NORM_INSTRUCTIONS * bool(contraction.finish)
        self.instructions += element_instructions((*trees_of(results), *terms))
        self.result_size = contraction.output.size << contraction.gated  # in accumulators
        written = sum(_stored_bytes(lowering, region) for region in contraction.results)
        if contraction.planar:
            accesses = len(results) + sum(operand.access == "strided" for operand in lowering.operands)
            self.instructions += PLANAR_INSTRUCTIONS * accesses
        self.result_bytes = (written + lowering.element_bytes * sum(contraction.full_size)) / (1 + contraction.gated)
        tensors = (contraction.filters, contraction.features, *contraction.results[1:], *contraction.operands)
        self.tensor_bytes = contraction.image_bytes + sum(region.nbytes for region in tensors)
        self.memory_seconds = transfer_seconds(self.tensor_bytes, gpu)
        self._two_splits_seconds = self.adding_seconds(2)

    def seconds(self, spec: GemmSpec, config: Configuration, tiling: Tiling, splits: int, partial: bool) -> float:
        """`spec` is the configuration's, multicast aside. With `partial`, a second launch finishes its sums."""
        steps = -(-tiling.steps // splits) / self.lowering.phases
        load = self._load_cycles(config, tiling, steps, 4 if partial else self._sector_bytes(config))
        total = self.kernel_seconds(spec, tiling, steps * self.math_cycles(spec), load, partial)
        return total + self.adding_seconds(splits) if partial else total

    def kernel_seconds(self, spec: GemmSpec, tiling: Tiling, math: float, load: float, partial: bool = False) -> float:
        """The time of a kernel with any source of A, given the cycles to multiply one tile and to load it."""
        each, merging = self._statistics_cost(spec, tiling, partial)
        instructions = (1 if partial else self.instructions + each) * spec.tile_m * spec.result_columns / WARPGROUP
        epilogue = instructions + spec.chunks * FENCE_CYCLES
        if spec.pingpong:
            cycles = tiling.waves * max(math, (math + epilogue) / spec.loop.consumers, load) + epilogue
        else:
            cycles = (tiling.waves - 1) * max(math + epilogue, load) + max(math, load) + epilogue
        cycles += tiling.waves * OVERLAP_LOSS * min(math, load)
        return self._launch_seconds(cycles + MEMORY_LATENCY_CYCLES + CLUSTER_CYCLES * (tiling.cluster - 1)) + merging

    def _sector_bytes(self, config: Configuration) -> float:
        """`result_bytes` in whole sectors. Very narrow tiles share each sector, and every one of them moves it."""
        lowering = self.lowering
        rows_along_m = lowering.route == "swapped" or lowering.contraction.planar
        if rows_along_m or lowering.extents(config.run)[1] <= config.tile_n:
            return self.result_bytes
        return self.result_bytes * max(1, SECTOR_BYTES / (config.tile_n * lowering.element_bytes))

    def _statistics_cost(self, spec: GemmSpec, tiling: Tiling, partial: bool) -> tuple[float, float]:
        """The instructions that they add to each element, and the seconds of their merge."""
        reductions = self.lowering.contraction.reductions
        if reductions is None:
            return 0.0, 0.0
        (samples, channels), block = reductions.regions[0].shape, BLOCK_ROWS if partial else spec.statistics_rows
        tiles = tiling.rows * tiling.cluster // samples * samples  # a halo's, without one that only fills a cluster
        rows = tiles * spec.tile_m if spec.in_strips else self.lowering.pixels
        slots = Slots.of(rows, samples, block, self.lowering.phases)
        passes = slots.used / (slots.phases * ceil_div(rows, block))
        merging = merge_seconds(slots, channels, reductions.group, planes(reductions.statistics), self.gpu)
        return passes * statistics_instructions(spec), merging

    def expanding_seconds(self, spec: GemmSpec) -> float:
        """The time to expand a broadcast operand to full size, for a kernel that loads it as a tile."""
        contraction = self.lowering.contraction
        for operand, full_size in zip(spec.operands, contraction.full_size):
            if operand.access == "tile" and not full_size:
                return pass_seconds(2 * contraction.output.nbytes, self.gpu)
        return 0.0

    def step_floor(self, spec: GemmSpec, config: Configuration) -> StepFloor:
        shared = [config._replace(multicast=each) for each in multicasts(self.lowering, self.gpu, config)]
        alone = Tiling(cluster=1, rows=1, columns=1, total=1, clusters=1, steps=1)
        load = min(self._load_cycles(each, alone, 1, 0) for each in shared)
        return StepFloor(self.math_cycles(spec), load, min(map(self._step_bytes, shared)) / l2_total_rate(self.gpu))

    def at_least(self, floor: StepFloor, steps: int, tiles: int, splitting: bool) -> float:
        """A lower bound of `seconds`, given the counts of K steps and of unsplit tiles.

        Ranking skips tiles whose bound is above the best time so far, so keep this in step with `seconds`.
        """
        math, load, l2 = floor
        share, sm_count = steps * _BELOW_ROUNDING / self.lowering.phases, self.gpu.sm_count

        def seconds(waves: float) -> float:
            cycles = share * _overlapped(waves * math, max(waves * load, tiles * l2))
            return self._launch_seconds(cycles + MEMORY_LATENCY_CYCLES)

        whole = seconds(-(-tiles // sm_count))
        return min(whole, seconds(tiles / sm_count) + self._two_splits_seconds) if splitting else whole

    def adding_seconds(self, splits: int) -> float:
        return SPLIT_SECONDS + pass_seconds(4 * splits * self.result_size, self.gpu)

    def _launch_seconds(self, cycles: float) -> float:
        """The time of a launch whose SMs are busy for `cycles`, while its tensors pass through memory."""
        rates = self.gpu.rates
        return rates.launch_seconds + _overlapped(cycles / rates.clock_hz, self.memory_seconds)

    def math_cycles(self, spec: GemmSpec) -> float:
        """The cycles to multiply one K step: the tensor cores', or those of the shared-memory reads that feed them."""
        chip, loop, step_bytes = self.gpu.chip, spec.loop, spec.tile_k * spec.element_bytes
        # Beside a K-major A, two lanes of a warp meet in each bank as they load a transposed B of TF32.
        conflicts = 2 if isinstance(loop, WarpMma) and spec.tf32 and spec.transposes == (False, True) else 1
        rows = spec.tile_m + conflicts * loop.readers_of_b(spec.tile_m, spec.consumer_rows) * spec.tile_n
        macs, reads = spec.tile_m * spec.tile_n * step_bytes / 2, rows * step_bytes / SHARED_BYTES_PER_CYCLE
        if isinstance(loop, WarpMma):
            cycles = max(macs / chip.warp_macs_per_cycle, reads)
            return cycles * (SINGLE_BUFFER_PENALTY if loop.buffers == 1 else 1) + FENCE_CYCLES
        return max(macs / chip.peak_macs_per_cycle, reads, CONSUMER_STEP_CYCLES)

    def _step_bytes(self, config: Configuration) -> float:
        size = self.lowering.element_bytes
        a, b = config.tile_m >> (config.multicast == "a"), config.tile_n >> (config.multicast == "b")
        a_row, b_row = config.tile_k * size, (config.run or config.tile_k) * size
        return config.tile_k * size * (a * max(1, MIN_ROW_BYTES / a_row) + b * max(1, MIN_ROW_BYTES / b_row))

    def _load_cycles(self, config: Configuration, tiling: Tiling, steps: float, result_bytes: float) -> float:
        """The cycles to load one tile: the longer of its L2 traffic and the producer's instructions."""
        step_bytes, rate = self._step_bytes(config), l2_rate(self.gpu, tiling.clusters * tiling.cluster)
        issue = PRODUCER_STEP_CYCLES + PRODUCER_BOX_CYCLES * (1 + config.tile_n // (config.run or config.tile_n))
        issue += PRODUCER_AXIS_CYCLES * len(self.lowering.axes)
        if self.lowering.route == "gather":
            issue += MEMORY_LATENCY_CYCLES + int(step_bytes) // 32
        return max(steps * issue, (steps * step_bytes + config.tile_m * config.tile_n * result_bytes) / rate)


def _stored_bytes(lowering: Lowering, result: Region) -> int:
    """What each element costs L2. A sector counts whole, however little of it eight lanes of a planar store fill."""
    if not lowering.contraction.planar or lowering.stores_pairs(result):
        return result.element_bytes
    spacing = result.strides[-2] * (lowering.axes[0].stride if lowering.phases > 1 else 1)
    nbytes = min(max(spacing * result.element_bytes, SECTOR_BYTES // 8), SECTOR_BYTES)
    return nbytes * SHARED_SECTOR_PENALTY if lowering.phases > 1 else nbytes


def _overlapped(one: float, other: float) -> float:
    return one + OVERLAP_LOSS * other if one > other else other + OVERLAP_LOSS * one


def l2_total_rate(gpu: Gpu) -> float:
    """Bytes a cycle, for all SMs together."""
    return gpu.rates.l2_bytes_per_second / gpu.rates.clock_hz


def l2_rate(gpu: Gpu, ctas: int) -> float:
    """Bytes a cycle, for each of so many CTAs."""
    return min(gpu.chip.load_bytes_per_cycle, l2_total_rate(gpu) / ctas)


def transfer_seconds(byte_count: int, gpu: Gpu) -> float:
    rates = gpu.rates
    if byte_count <= rates.resident_bytes:
        return byte_count / rates.l2_bytes_per_second
    return rates.memory_ramp_seconds + byte_count / rates.memory_bytes_per_second


def pass_seconds(byte_count: int, gpu: Gpu) -> float:
    """One more kernel, which moves this many bytes at memory speed."""
    return gpu.rates.launch_seconds + transfer_seconds(byte_count, gpu)


class Estimate(NamedTuple):
    fill: float | None  # useful multiply-adds over those that the launches occupy; None without tensor cores
    roofline_seconds: float
    bound: str  # "tensor cores" or "memory"


def _skipped_bytes(task: Task) -> int:
    """The input bytes that no tap reaches: three quarters of them, under a 1x1 filter of stride 2."""
    if not (isinstance(task, Product) and isinstance(problem := task.problem, ConvProblem)):
        return 0
    if isinstance(task, Forward if problem.transposed else InputGradient):
        return 0
    batch, channels, *extents = problem.product if problem.transposed else problem.input
    return batch * channels * (prod(extents) - pixels_read(problem.axes)) * DTYPE_BYTES[problem.dtype]


def estimate(task: Task, plan: Plan, gpu: Gpu) -> Estimate:
    """The roofline is the task's: each tensor crosses the memory bus once, and the tensor cores run at their peak."""
    occupied = sum(launch.occupied_macs for launch in plan.launches)
    moved = sum(tensor.nbytes for tensor in (*task.inputs, *task.outputs)) - _skipped_bytes(task)
    memory = moved / gpu.chip.memory_bytes_per_second
    compute = 0.0
    if occupied and isinstance(task, Product):
        compute = task.macs / gpu.peak_macs_per_second(DTYPE_BYTES[task.problem.dtype])
    fill = task.macs / occupied if occupied else None
    return Estimate(fill, max(compute, memory), "tensor cores" if compute > memory else "memory")
