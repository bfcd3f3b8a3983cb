"""Errors whose message is the whole story, so they are shown without a traceback."""


class CircuitcheckError(ValueError):
    """Something the user can put right: the message says where and how."""


class PromptError(CircuitcheckError):
    """A prompt file, or one of its rows, cannot be used."""


class ModelError(CircuitcheckError):
    """The model cannot be loaded, or cannot be run exactly."""
