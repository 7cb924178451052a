"""`Model.export`: forms that are used without Headrace.

_files  choosing the format, state dicts, and writing a file whole
_onnx   the ONNX graph
"""
