"""The bytes that a launch moves."""

import numpy as np


class Traffic:
    """TMA's boxes count whole, and once however many CTAs receive them.

    Threads' loads count each byte once, as if L1 caught every repeat, and so do their stores. That takes a list of
    every address, so it is kept only if asked for.
    """

    def __init__(self, lists_accesses):
        self.shared_bytes = 0  # read or written, by threads, TMA or the tensor cores
        self.box_bytes = 0
        self._accesses = {"load": [], "store": []} if lists_accesses else None

    def note(self, kind, addresses, size):
        if self._accesses is not None:
            self._accesses[kind].append((addresses.astype(np.int64)[:, None] + np.arange(size)).ravel())

    @property
    def l2_bytes(self):
        return self.box_bytes + sum(len(np.unique(np.concatenate(each))) for each in self._accesses.values() if each)
