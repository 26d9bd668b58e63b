"""Playing one episode with tools by hand, in the driver's place."""

import threading

from trierl import SamplingParams
from trierl.rollouts.tools.episode import ToolEpisode


class ByHand:
    """`context` is what the model reads next, or None once the episode is over."""

    def __init__(self, prompt, renderer, tools, runner):
        self.episode = ToolEpisode(
            {}, prompt, tools, renderer, SamplingParams(1), 10**6, None, runner
        )
        self.trajectory = self.episode.trajectory
        self._progress = threading.Event()
        self.episode.start(self._progress.set)
        self.read_results()

    def say(self, sample):
        self._ask.take(sample)

    def read_results(self):
        while self.episode.is_busy:
            self._progress.wait(0.01)
        asks = [] if self.episode.is_over else self.episode.advance()
        self._ask = asks[0] if asks else None
        self.context = self._ask.request.context if asks else None
