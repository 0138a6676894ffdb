"""What has been asked for, by any thread of any process, and not yet acted on."""

from dataclasses import dataclass
from typing import NamedTuple

from stretto.parallel import Channel


class Asked(NamedTuple):
    """What all processes are to do at the end of this step."""

    stop: bool = False
    evaluation: bool = False
    checkpoint: bool = False
    signalled: bool = False
    rollback: bool = False


_NOTHING = Asked()


@dataclass(slots=True)
class Requests:
    stop: str | None = None
    evaluation: bool = False
    checkpoint: bool = False
    rollback: bool = False
    signal: int = 0

    def share_signal(self, channel: Channel) -> bool:
        """Give every process the signal that any has had. Returns whether there is one, which is the same for all."""
        (signals,) = channel.exchange([self.signal])
        if signal := int(max(signals)):
            self.signal = signal
        return bool(signal)

    def take(self, channel: Channel, earlier: Asked = _NOTHING) -> Asked:
        """Agree on the requests. Each is read once, since another thread or a signal may set it at any moment."""
        stop, evaluation, checkpoint, signal = self.stop is not None, self.evaluation, self.checkpoint, self.signal
        if evaluation:
            self.evaluation = False
        if checkpoint:
            self.checkpoint = False
        if rollback := self.rollback:
            self.rollback = False
        if channel.size > 1:
            *flags, signals = channel.exchange([stop, evaluation, checkpoint, rollback, signal])
            (stop, evaluation, checkpoint, rollback), signal = map(any, flags), int(max(signals))
            if stop:
                self.stop = next(filter(None, channel.gather(self.stop)), "")
            if signal:
                self.signal = signal
        if not (stop or evaluation or checkpoint or rollback or signal):
            return earlier
        checkpoint, rollback = checkpoint or earlier.checkpoint, rollback or earlier.rollback
        return Asked(stop or bool(signal), evaluation, checkpoint, bool(signal), rollback)
