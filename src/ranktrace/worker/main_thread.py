"""Running a function on the main thread at another thread's request."""

from __future__ import annotations

import ctypes
import threading
from typing import Callable

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_RETURN_S = 0.05


class MainThreadCall:
    """The function runs between two bytecodes, as a signal handler would.

    No signal is sent, so the script's own handlers and system calls are left alone. A main thread
    that is blocked outside Python runs it only when it returns.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._is_queued = False
        self._callback = _PendingCall(self._run)
        # The interpreter may still hold the pointer when this object has been collected.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._callback))

    def request(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._function()
        elif not self._is_queued:
            self._is_queued = True
            if ctypes.pythonapi.Py_AddPendingCall(self._callback, None) != 0:
                self._is_queued = False

    def _run(self, _argument: object) -> int:
        self._is_queued = False
        try:
            self._function()
        except (SystemExit, KeyboardInterrupt) as error:
            # Raised by a signal handler and meant for the script, but it cannot cross ctypes.
            target = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(type(error))
            threading.Timer(_RETURN_S, ctypes.pythonapi.PyThreadState_SetAsyncExc, target).start()
        return 0
