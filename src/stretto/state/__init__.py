"""The State of a run, and the bases of the plug-ins that work on it."""

from stretto.state.logger import Logger
from stretto.state.run_state import Current as Current
from stretto.state.run_state import RunContext as RunContext
from stretto.state.run_state import RunState as RunState
from stretto.state.state import Algorithm, Callback, Chain, State
from stretto.state.state import Plugin as Plugin

__all__ = ["Algorithm", "Callback", "Chain", "Logger", "State"]
