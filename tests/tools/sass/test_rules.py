"""Each rule holds for a real kernel, and breaks when its fault is planted: in the PTX if ptxas decides the matter."""

import functools
import importlib.metadata
import re
import subprocess
from dataclasses import replace

import pytest

from cute_kernels import planning
from cute_kernels.architectures import ARCHITECTURES
from cute_kernels.registry import Registry, build
from cute_kernels.sass.listing import Listing
from cute_kernels.specs.gemm import PARTIAL_SUMS, GemmInput, GemmSpec
from cute_kernels.specs.halo import GemmHalo
from tools.sass import rules
from tools.sass.flow import Flow
from tools.sass.rules import Compiled

pytest.importorskip("cutlass")

HOPPER = ARCHITECTURES["sm_90a"]
WGMMA = GemmSpec("bfloat16", 128, 256, 64, 4, GemmInput("im2col"), GemmInput(multicast=True), axes=2, store_stages=2)
DOUBLE = GemmSpec("bfloat16", 128, 64, 64, 3, mainloop="mma_double")


@functools.cache
def binary_of(spec, arch=HOPPER.name):
    registry = Registry.default()
    assert not build.build(registry, [build.Kernel(spec, arch)], jobs=1).failed
    return registry.entries.load(spec, arch)


@functools.cache
def compiled(spec):
    return Compiled(spec, HOPPER, Listing.of(binary_of(spec).cubin))


def broken(kernel):
    return [fault.partition(":")[0] for fault in kernel.broken_rules()]


def edited(text, pattern, replacement, count=0):
    text, made = re.subn(pattern, replacement, text, count=count)
    assert made
    return text


def written(code):
    """A listing of instructions with semicolons between. Words in lower case are labels."""
    names = {name: f".L_x_{number}" for number, name in enumerate(re.findall(r"(\w+):", code))}
    lines = [
        f"{names[line[:-1]]}:"
        if line.endswith(":")
        else " /*0000*/ " + re.sub("[a-z]+", lambda name: f"`({names[name[0]]})", line) + " ;"
        for line in re.split("; |(?<=:) ", code)
    ]
    return Listing("\n".join(lines))


def reassembled(folder, pattern, replacement):
    """WGMMA's PTX with one edit, through the ptxas that Triton brings. The edit may use the address `at`."""
    ptxas = next(file.locate() for file in importlib.metadata.files("triton") if file.name == "ptxas")
    ptx = edited(binary_of(WGMMA).ptx, r"\.version \S+", ".version 8.7")
    ptx = edited(ptx, r"(?s)\.entry.*?\n\{", r"\g<0>\n.reg .u32 at;\nmov.u32 at, %dynamic_smem_size;", count=1)
    (folder / "in.ptx").write_text(edited(ptx, pattern, replacement, count=1))
    subprocess.run([ptxas, "-arch=sm_90a", "in.ptx", "-o", "out.cubin"], cwd=folder, check=True)
    return Compiled(WGMMA, HOPPER, Listing.of((folder / "out.cubin").read_bytes()))


@pytest.mark.parametrize(("spec", "mma", "count"), [(WGMMA, "HGMMA", 4), (DOUBLE, "HMMA", 32)])
def test_a_sound_kernel_keeps_every_rule_and_its_k_loops_are_found(spec, mma, count):
    kernel = compiled(spec)
    listing = kernel.listing
    assert kernel.broken_rules() == []
    assert (listing.registers, listing.local_bytes, kernel.shared_bytes) == (168, 0, spec.shared_bytes)
    assert len(listing.find(mma, kernel.consumer_loop)) == count
    assert len(listing.find("UTMALDG", kernel.producer_loop)) == 2
    assert kernel.flow.depth(kernel.consumer_loop) == kernel.flow.depth(kernel.producer_loop) == 2


@pytest.mark.slow
def test_kernels_without_tensor_cores_wait_first_too():
    for spec in planning.copy_kernels("bfloat16"):
        listing = compiled(spec).listing
        assert broken(compiled(spec)) == [] and listing.find("PREEXIT") and listing.find("LDG")


@pytest.mark.sampled(default=1)
@pytest.mark.parametrize("bits", [32, 64])
def test_division_in_the_producers_loop(tmp_path, bits):
    loads = f".reg .u{bits} n, d; ld.volatile.shared.u{bits} n, [at]; ld.volatile.shared.u{bits} d, [at+8];"
    division = f"{{ {loads} div.u{bits} n, n, d; st.volatile.shared.u{bits} [at], n; }}"
    kernel = reassembled(tmp_path, r".*cp\.async\.bulk\.tensor.*im2col", rf"{division}\n\g<0>")
    assert "division in the producer's K loop" in broken(kernel)


def test_reading_an_accumulator_between_mmas_serialises_them(tmp_path):
    kernel = reassembled(
        tmp_path, r"wgmma\.mma_async[^{]*\{\s*(%\w+)[^;]*;", r"\g<0>\nst.volatile.shared.b32 [at], \1;"
    )
    assert "serialised wgmma" in broken(kernel)


def test_an_array_in_local_memory(tmp_path):
    access = "ld.volatile.shared.u32 i, [at]; st.local.u32 [i], i; ld.local.u32 i, [array]; st.shared.u32 [at], i;"
    kernel = reassembled(
        tmp_path, r".*griddepcontrol\.wait", rf"{{ .local .b32 array[8]; .reg .u32 i; {access} }}\g<0>"
    )
    assert "spills" in broken(kernel) and kernel.listing.local_bytes >= 32


def test_static_shared_memory_counts(tmp_path):
    planted = "{ .shared .b8 more[32768]; st.volatile.shared.u8 [more], 0; }"
    kernel = reassembled(tmp_path, r".*griddepcontrol\.wait", rf"{planted}\g<0>")
    assert kernel.shared_bytes == WGMMA.shared_bytes + 32768 and "shared memory" in broken(kernel)


@pytest.mark.sampled(default=2)
@pytest.mark.parametrize(
    ("before", "after", "rules"),
    [
        ("", "ld.global.u32 i, [far];", []),
        ("", "ld.global.nc.u32 i, [far];", ["non-coherent load"]),
        ("ld.volatile.global.u32 i, [far];", "", ["global access before the grid wait"]),
        ("st.global.u32 [far], i;", "", ["global access before the grid wait"]),
        ("red.global.add.u32 [far], i;", "", ["global access before the grid wait"]),
        (
            "setp.eq.u32 p, i, 7; @p bra around;",
            "around:",
            ["global access before the grid wait", "release before the grid wait"],
        ),
        ("griddepcontrol.launch_dependents;", "", ["release before the grid wait"]),
    ],
)
def test_what_may_come_before_and_after_the_grid_wait(tmp_path, before, after, rules):
    start = ".reg .u32 i; .reg .u64 far; .reg .pred p; ld.volatile.shared.u64 far, [at]; cvt.u32.u64 i, far;"
    planted = rf"{{ {start} {before} \g<0> {after} st.volatile.shared.u32 [at], i; }}"
    found = broken(reassembled(tmp_path, r"griddepcontrol\.wait;", planted))
    assert [rule for rule in found if re.search("coherent|grid wait", rule)] == rules


@pytest.mark.parametrize(
    ("code", "early"),
    [
        ("ACQBULK; LDG", False),
        ("@P0 ACQBULK; LDG", True),
        ("@P0 BRA there; ACQBULK; there: LDG", True),
        ("BRA.U UP0, there; LDG; there: ACQBULK", True),
        ("BRA there; back: LDG; EXIT; there: ACQBULK; BRA back", False),
        ("BRA there; back: ACQBULK; EXIT; there: LDG; BRA back", True),
        ("BSSY B0, there; ACQBULK; there: LDG", False),
        ("@P0 EXIT; LDG", True),
        ("BRX R2; ACQBULK; there: LDG", True),
    ],
)
def test_paths_decide_what_is_before_the_wait_and_not_addresses(code, early):
    kernel = Compiled(WGMMA, HOPPER, written(code))
    assert kernel.before_the_wait("LDG") == ["LDG"] * early


@pytest.mark.parametrize(
    ("pattern", "replacement", "rule"),
    [
        (r"\.IM2COL", "", "missing instruction"),
        (r"\.MULTICAST", "", "missing instruction"),
        ("UTMASTG", "STG", "missing instruction"),
        ("HGMMA", "HMMA", "missing instruction"),
        (r"BRA\b", "JMP", "missing K loop"),
        (r"USETMAXREG\.TRY_ALLOC", "NOP", "setmaxnreg"),
        (r"(DEALLOC\S*) 0x28", r"\1 0x30", "setmaxnreg"),
        (r"(?s)(REGCOUNT.*?)0x000000a8", r"\g<1>0x000000a0", "setmaxnreg budget"),
        (r"(?s)(REGCOUNT.*?)0x000000a8", r"\g<1>0x000000b0", "registers"),
        ("ACQBULK", "NOP", "global access before the grid wait"),
        (r"gsb0, 0x1", "gsb0, 0x0", "serialised wgmma"),
        (r".*HGMMA.*\n", r"\g<0>" + " /*0000*/ NOP ;\n" * 10, "long K step"),
    ],
)
def test_a_fault_in_the_listing(pattern, replacement, rule):
    kernel = compiled(WGMMA)
    assert rule in broken(replace(kernel, listing=Listing(edited(kernel.listing.text, pattern, replacement))))


@pytest.mark.parametrize(
    ("after", "overwrites"),
    [
        ("MOV R11, RZ", True),
        ("MOV R12, R11; STS [R8], R9; ISETP.NE.AND P0, PT, R8, RZ, PT", False),
        ("LDC.64 R7, UR4", True),
        ("IADD3 P0, R8, R1, R2", True),
        ("WARPGROUP.DEPBAR.LE GSB, 0X0; MOV R8, RZ", False),
        ("WARPGROUP.DEPBAR.LE GSB, 0X1; MOV R8, RZ", True),
        ("@P0 BRA past; WARPGROUP.DEPBAR.LE GSB, 0X0; past: MOV R8, RZ", True),
    ],
)
def test_a_running_wgmma_s_registers_are_followed_along_every_path(after, overwrites):
    text = written(f"HGMMA R24, R8, UR4, R24, GSB; {after}; EXIT").text.replace("GSB", "gsb0")
    faults = rules.running_wgmmas_keep_their_a(Compiled(WGMMA, HOPPER, Listing(text)), WGMMA)
    assert bool(list(faults)) == overwrites


HALO = GemmSpec(
    "bfloat16", 256, 64, 64, 2, GemmInput("halo"), axes=2, store_stages=2, halo=GemmHalo(16, (3, 3), (1, 1))
)


@pytest.mark.parametrize(
    ("pattern", "replacement", "rule"),
    [
        (r"gsb0, 0x1", "gsb0, 0x0", "serialised wgmma"),
        (r".*HGMMA.*\n", r"\g<0> /*0000*/ MUFU.RCP R0, R0 ;\n", "division in the tap loop"),
        (r".*LDSM.*\n", r"\g<0>\g<0>", "fragments not reused"),
        (r"(LDSM\S* |HGMMA\S* R\d+, )R\d+", r"\1R200", "fragment overwritten"),
        (r"HGMMA\S* R\d+, (R\d+).*\n", r"\g<0> /*0000*/ MOV \1, RZ ;\n", "fragment overwritten"),
    ],
)
def test_a_fault_in_a_halo_s_tap_loop(pattern, replacement, rule):
    kernel = compiled(HALO)
    assert broken(kernel) == [] and len(kernel.listing.find("HGMMA", kernel.consumer_loop)) == 24
    assert broken(replace(kernel, listing=Listing(edited(kernel.listing.text, pattern, replacement)))) == [rule]


def test_shared_memory_is_held_to_the_architectures():
    assert broken(replace(compiled(WGMMA), arch=ARCHITECTURES["sm_120a"])) == ["shared memory"]


def test_a_single_buffered_loop_does_not_pass_for_a_double_buffered_one():
    single = compiled(replace(DOUBLE, mainloop="mma_single"))
    assert broken(single) == []
    assert broken(replace(single, spec=DOUBLE)) == ["fragments not interleaved"]


def test_the_way_back_from_a_barriers_retry_is_no_loop():
    assert Flow(written("top: HMMA; HMMA; HMMA; BRA retry; back: HMMA; BRA top; retry: BRA back")).loops == [range(6)]


def weight_gradient(*tile, run, **fields):
    operands = GemmInput(run=64), GemmInput("im2col", run=run)
    return GemmSpec("bfloat16", *tile, *operands, axes=2, mainloop="mma_double", results=PARTIAL_SUMS, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "spec"),
    [
        ("sm_90a", GemmSpec("bfloat16", 64, 8, 64, 16, GemmInput(multicast=True), swapped=True, schedule="pingpong")),
        ("sm_120a", weight_gradient(64, 64, 64, 6, run=8, schedule="pingpong")),
        ("sm_120a", weight_gradient(128, 160, 32, 5, run=32)),
    ],
    ids=["results of half a word", "eight boxes a step", "the grid's size in both roles"],
)
def test_kernels_that_ptxas_finds_hard(arch, spec):
    assert Compiled(spec, ARCHITECTURES[arch], Listing.of(binary_of(spec, arch).cubin)).broken_rules() == []
