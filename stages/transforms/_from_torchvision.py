"""What to write in place of the names that only torchvision's transforms have."""

from typing import NoReturn

_REMEDIES = {
    "Compose": "Give the loader a plain list, as in transforms=[...].",
    "Lambda": "Put your function of a batch in the list itself, or one of a sample in PerSample.",
    "RandomRotation": "Use RandomAffine(degrees).",
    **dict.fromkeys(("ToTensor", "ToDtype", "ConvertImageDtype"), "Use ToFloat(), which scales to 0..1."),
    **dict.fromkeys(("PILToTensor", "ToImage"), "Leave it out, since images arrive channels first."),
}


def refuse_name(name: str) -> NoReturn:
    message = f"module {__package__!r} has no attribute {name!r}"
    raise AttributeError(f"{message}. {_REMEDIES[name]}" if name in _REMEDIES else message)
