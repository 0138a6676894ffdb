"""What SIGTERM and Ctrl-C do during `fit`."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from stretto.state.run_state import Requests

_SECONDS_TO_REACT = 2.0


@contextmanager
def deferred_signals(requests: Requests, has_peers: bool) -> Iterator[None]:
    """SIGTERM and Ctrl-C only set `requests.signal`, and act once the step is saved. A second Ctrl-C acts at once."""
    interrupts, owner, handled_at = 0, os.getpid(), float("-inf")

    def note(number: int, _frame: object) -> None:
        nonlocal interrupts, handled_at
        if number == signal.SIGTERM and os.getpid() != owner:
            # A process forked meanwhile inherits this handler, and `terminate()` must still end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        handled_at = time.monotonic()
        interrupts += number == signal.SIGINT
        if interrupts > 1 and number == signal.SIGINT:
            raise KeyboardInterrupt
        requests.signal = max(requests.signal, number)

    try:
        with ExitStack() as held:
            if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
                for number in (signal.SIGINT, signal.SIGTERM):
                    earlier = signal.signal(number, note)
                    held.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
                if has_peers:
                    held.enter_context(_listening(lambda: handled_at))
            yield
        if requests.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if requests.signal:
            raise SystemExit(128 + requests.signal)
    finally:
        requests.signal = 0


@contextmanager
def _listening(handled_at: Callable[[], float]) -> Iterator[None]:
    """No handler runs while the main thread waits in a collective, so a thread hears of signals through a socket."""
    global _is_listening
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        if (earlier := signal.set_wakeup_fd(theirs.fileno())) != -1:  # There is only one, and an event loop needs it.
            signal.set_wakeup_fd(earlier)
            yield
            return
        _is_listening = True
        thread = threading.Thread(target=_listen, args=(ours, handled_at), name="stretto-signals", daemon=True)
        thread.start()
        try:
            yield
        finally:
            _stop_listening()
            theirs.shutdown(socket.SHUT_WR)
            thread.join()


def _listen(signals: socket.socket, handled_at: Callable[[], float]) -> None:
    interrupts = 0
    while heard := signals.recv(1):
        interrupts += heard[0] == signal.SIGINT
        if interrupts > 1 and heard[0] == signal.SIGINT:
            time.sleep(_SECONDS_TO_REACT)
            if time.monotonic() - handled_at() > 1.5 * _SECONDS_TO_REACT:  # It may have run just before this thread.
                os._exit(128 + signal.SIGINT)


def _stop_listening() -> None:
    global _is_listening
    if _is_listening:
        _is_listening = False
        signal.set_wakeup_fd(-1)


_is_listening = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)  # A loader's worker gets the same Ctrl-C, which isn't a second.
