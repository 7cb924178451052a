"""What the readings say about a run's limit.

_load       how much each stage, the CPU and the GIL are needed
_advisor    why a stage is slow, and the setting that cures it
_diagnosis  the stage that limits a run, in a sentence
"""
