"""The reasons for which a function may not draw random numbers."""

from torch2jax._errors import BridgeError, StrategyCannotWork, TryAgain


class RefusedDraw(BridgeError):
    """A draw where none may be made. Each subclass is one reason."""

    message: str

    def __init__(self, message: str = "") -> None:
        super().__init__(message or self.message)


class DrawInDerivative(RefusedDraw):
    message = (
        "draws random numbers, so its derivative would not see the same draw. "
        "Pass rng=key, or call .eval() on the module before wrapping it."
    )


class SharedDraw(RefusedDraw):
    message = (
        "draws random numbers where the rows of a vmap would share one draw, or the devices of a "
        "mesh or the two runs of jax.checkpoint would disagree on it. Tracing did not see the "
        "draw, because it happens only on some data or output_shapes hid it. Pass rng=key."
    )


class DrawUnderVmap(RefusedDraw, StrategyCannotWork):
    message = "draws random numbers in a backward pass, or in a way that vmap cannot follow"


class KeyNeeded(RefusedDraw, TryAgain):
    """The attempt left its key on the GPU, because the function had never been seen to draw."""

    message = "draws random numbers, which it had not done while it was traced"


class DrawByAlias(RefusedDraw):
    message = (
        "draws from the global generator of NumPy or of Python's random module by an alias, such "
        "as scipy.stats or `from random import random`. No key decides such a draw, so a "
        "derivative or a repeated call would see another. Pass rng=key, and call the function "
        "through its module, as in random.random() or np.random.rand(). Give SciPy "
        "random_state=np.random.randint(2**31)."
    )
