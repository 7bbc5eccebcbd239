"""The exceptions that the native module raises."""


class InputError(ValueError):
    """Options or a file that cannot be used. The message names the place and the cure."""


class ViolationError(RuntimeError):
    """A policy broke an invariant during a run."""


def interrupt(thread: int) -> None:
    """Raises KeyboardInterrupt in whatever Python code the thread with this id is running."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
    )
