"""The passes over a loader: training, evaluation and prediction.

_training      the loop of one call of `train`: epochs, validation, stopping and saving. Start here.
_descent       one batch's updates
_window        the gradient of one optimizer step
_evaluation    one pass that leaves training as it found it
_predictions/  such a pass that writes the model's outputs
_forward       running a step function, for all of these
_intake        taking their batches from a loader
"""
