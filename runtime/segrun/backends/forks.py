"""Lets a process fork with models loaded, as gunicorn's --preload does."""

import ctypes
import os
import weakref

from segrun.backends.session import Session

OPEN_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _reset_sessions() -> None:
    for session in OPEN_SESSIONS:
        # Freeing a thread pool joins its threads, which a child does not have, so leak the pools.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(vars(session).values())))
        session.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_sessions)
