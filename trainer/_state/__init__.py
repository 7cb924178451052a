"""Where training stands.

_settings  what a trainer was given, with its precision
_context   `Context`, and the record behind it
_callback  `Callback`, and calling a trainer's callbacks
_course    one model's place in its training, and the limits of a call
"""
