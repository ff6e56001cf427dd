"""The simulator cannot tell time, so tests say what each contender took."""

import torch


class ScriptedClock:
    """Reports for each capture in turn the seconds that a test dictates. With `replay`, its first replay runs."""

    device_name = "scripted"

    def __init__(self, seconds_each, device="cpu", l2_bytes=0, replay=False):
        self.seconds_each, self.device, self.l2_bytes = seconds_each, torch.device(device), l2_bytes
        self.captures, self.turns, self._replay, self._unplayed = 0, [], replay, {}

    def capture(self, work):
        if self._replay:
            self._unplayed[self.captures] = work
        self.captures += 1
        return self.captures - 1

    def seconds(self, captured):
        if work := self._unplayed.pop(captured, None):
            work()
        self.turns.append(captured)
        return self.seconds_each[captured]
