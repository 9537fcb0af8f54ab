"""A user's callback, which stops a run in mid-epoch as a cluster would."""

import signal


class Stop:
    def __init__(self, step):
        self.step = step

    def before_step(self, runner):
        if runner.step == self.step:
            signal.raise_signal(signal.SIGTERM)
