"""Keeps the packages' docstrings, which map their private parts, out of the API reference."""

import griffe


class WithoutMaps(griffe.Extension):
    def on_module_instance(self, *, mod, **_):
        if mod.is_init_module:
            mod.docstring = None
