"""The ranks of one trainer, each with a share of every batch: agreeing, and stopping together.

_team          their votes, meetings and broadcasts
_carriers      what sums a tensor over them: the engine or NCCL
_signals       turning a signal to any of them into a stop of all
_random_state  each one's global random generators
"""
