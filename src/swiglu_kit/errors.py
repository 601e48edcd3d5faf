"""The errors that are particular to this library. Bad arguments raise ValueError or TypeError."""


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for cannot run here. The message says what to install or change."""


class KernelError(RuntimeError):
    """A PyPTO kernel failed to trace, compile or run. The message is the vendor's own."""
