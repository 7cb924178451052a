"""`Model`, with its weights and its objective.

_model      `Model`, and its inside for the other parts
_weights/   its parameters by name
_objective  what is minimised: scaled terms and L2
_export     forms that are used without Headrace, with `_onnx`
"""
