"""Real transitions from PettingZoo games, with a row for each agent that must act."""

from plugrl_async.learning.game_stream import MultiAgentStream
from plugrl_async.learning.policy_ledger import MultiAgentReady, MultiAgentSteps

__all__ = ["MultiAgentReady", "MultiAgentSteps", "MultiAgentStream"]
