"""Fine-tuning language models on chats, preferences and rewards. It needs the `text` extra."""

from stretto.text.chats import Chats, Preferences
from stretto.text.grpo import GRPO
from stretto.text.log_probs import SFT, token_log_probs
from stretto.text.models import load_model
from stretto.text.preference import DPO, RewardLoss
from stretto.text.rollouts import Rollouts

__all__ = ["DPO", "GRPO", "SFT", "Chats", "Preferences", "RewardLoss", "Rollouts", "load_model", "token_log_probs"]
