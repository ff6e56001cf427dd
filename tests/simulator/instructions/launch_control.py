"""Cluster launch control, by which a running cluster takes over the work of one that has not started."""

import numpy as np

from ..decoding import instruction
from ..memory.shared_memory import CHUNK
from ..values import UNIT, in_lane
from .memory import addressing, load
from .synchronisation import shared_address

# The response is opaque. Ours has four words: the first CTA's x, y and z, and whether there is one.
_TRY = r"async shared::cta mbarrier::complete_tx::bytes multicast::cluster::all b128"


@instruction("clusterlaunchcontrol.try_cancel", modifiers=_TRY)
def _try_cancel(ins):
    ins.cooperative = True
    target, signal, everywhere = shared_address(ins, 0), shared_address(ins, 1), ins.has("multicast::cluster::all")

    def step(r, path):
        team, lanes = path.team, path.lanes
        for lane in lanes.listed:
            start, place = (team.cta.shared.offset(in_lane(address(r), lane)) for address in (target, signal))
            first = team.launch.cancel_a_cluster()
            response = np.array([*first, 1] if first else [0] * 4, np.uint32).view(UNIT[CHUNK])
            for cta in team.cluster.ctas if everywhere else [team.cta]:
                barrier = cta.mbarrier(team, lanes, place)
                cta.shared.begin_asynchronous_write(start, start + CHUNK, team.clock[lanes.warps[0]], barrier.agent)
                cta.shared.end_asynchronous_write(start, response, barrier.phase + 1)
                cta.obligations[barrier.agent] = barrier.phase + 1
                barrier.add_bytes(-CHUNK)

    return step


@instruction("ld.shared.b128")
def _load_response(ins):
    """Nothing else here has 128 bits, so such a register holds only a value that all threads share."""
    d, locate = ins.target(), addressing(ins, 1, "shared")

    def step(r, path):
        responses = load(path, *locate(r, path), CHUNK)
        if responses.tobytes() != responses[:1].tobytes() * len(responses):
            raise ins.unsupported("a 128-bit register that differs between threads")
        r[d] = int.from_bytes(responses[:1].tobytes(), "little")

    return step


@instruction("clusterlaunchcontrol.query_cancel", modifiers="is_canceled get_first_ctaid v4 b128")
def _query(ins):
    targets, response, is_test = ins.targets(), ins.source(1), ins.has("is_canceled")

    def step(r, path):
        words = [r[response] >> shift & 0xFFFF_FFFF for shift in range(0, 128, 32)]
        for d, value in zip(targets, [bool(words[3])] if is_test else words):
            r[d] = value

    return step
