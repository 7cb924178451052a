"""The passes over a loader: training and evaluation.

_training    the loop of one call of `train`: epochs, validation, stopping and saving
_descent     one batch's updates
_window      the gradient of one optimizer step
_forward     running a step function, for training and evaluation alike
_evaluation  one pass that leaves training as it found it
_stuck       giving up on a stuck reader in such a pass
_setup       what a trainer lends to these loops
_limits      when `train` has done enough
_precision   autocast and the loss scale
_missing     tracing a loss of NaN to a missing value
"""
