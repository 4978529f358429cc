"""Give each env of a worker the OpenGL context that it last had. For Linux.

A thread has one current context. Renderers make theirs current once, and take it that it stays so.
Beside a neighbour that does the same, they would draw with its textures, into its buffers.
"""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from functools import partial
from operator import attrgetter, call
from typing import Any

_EGL_DRAW, _EGL_READ, _OSMESA_TYPE = 0x3059, 0x305A, 0x23
Restore = Callable[[], Any]


def _pointer(function: Any, *arguments: Any) -> c_void_p:
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _save_egl(egl: Any, context: c_void_p) -> Restore:
    surfaces = [_pointer(egl.eglGetCurrentSurface, use) for use in (_EGL_DRAW, _EGL_READ)]
    return partial(egl.eglMakeCurrent, _pointer(egl.eglGetCurrentDisplay), *surfaces, context)


def _save_glx(glx: Any, context: c_void_p) -> Restore:
    parts = glx.glXGetCurrentDisplay, glx.glXGetCurrentDrawable, glx.glXGetCurrentReadDrawable
    return partial(glx.glXMakeContextCurrent, *map(_pointer, parts), context)


def _save_osmesa(mesa: Any, context: c_void_p) -> Restore:
    width, height, layout, kind, pixels = c_int(), c_int(), c_int(), c_int(), c_void_p()
    mesa.OSMesaGetColorBuffer(context, *map(byref, (width, height, layout, pixels)))
    mesa.OSMesaGetIntegerv(_OSMESA_TYPE, byref(kind))
    return partial(mesa.OSMesaMakeCurrent, context, pixels, kind, width, height)


_LIBRARIES = (
    ("libEGL.so.1", "eglGetCurrentContext", _save_egl),
    ("libOSMesa.so.8", "OSMesaGetCurrentContext", _save_osmesa),
    ("libOSMesa.so.6", "OSMesaGetCurrentContext", _save_osmesa),
    ("libGLX.so.0", "glXGetCurrentContext", _save_glx),
)


class _LoadedLibrary(ctypes.Structure):
    """The start of `dl_phdr_info`."""

    _fields_ = (("skipped", c_void_p * 4), ("loads", ctypes.c_ulonglong))


# Its result is never 0, so it ends the iteration.
_read_loads = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_LoadedLibrary))(attrgetter("contents.loads"))


def _count_loads(iterate: Any) -> int:
    """How many libraries the process has loaded.

    No Python code may run under the loader's lock: it could pass the GIL to a thread that then
    waits for that lock, as an import does. So the callback is a C function, and the collector,
    which runs finalizers, is paused. `map` makes the three calls with no thread switch between.
    """
    count = partial(iterate, _read_loads, None)
    if not gc.isenabled():
        return count()
    steps: tuple[Callable[[], Any], ...] = gc.disable, count, gc.enable
    return list(map(call, steps))[1]


class GLContexts:
    def __init__(self) -> None:
        self.seen = False  # some env has had a context
        self.has_render_mode = False  # some env does
        self._saved: dict[int, tuple[int | None, Restore]] = {}  # by env key
        self._thread = threading.get_ident()
        self._iterate = ctypes.PyDLL(None).dl_iterate_phdr if sys.platform == "linux" else None
        self._loads = 0
        self._found: list[tuple[Any, Any, Callable[..., Restore]]] = []

    @property
    def can_restore(self) -> bool:
        return self._iterate is not None

    def in_use(self) -> bool:
        """Whether any step may draw. GLFW loads OpenGL only with its first window."""
        return self.seen or (
            self.has_render_mode and bool("glfw" in sys.modules or self._libraries())
        )

    def _libraries(self) -> list[tuple[Any, Any, Callable[..., Restore]]]:
        # Looking for a library takes far longer than counting them.
        if self._iterate and (loads := _count_loads(self._iterate)) != self._loads:
            self._found, self._loads = _loaded_libraries(), loads
        return self._found

    def current(self) -> tuple[int | None, Callable[[], Restore]] | None:
        """This thread's context, and how to save it."""
        for library, function, save in self._libraries():
            if (context := _pointer(function)).value:
                return context.value, partial(save, library, context)
        return None

    def run(self, env_key: int, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of this env, or its factory."""
        if threading.get_ident() != self._thread:  # a context stays with one thread
            return work(*arguments)
        before, own = self.current(), self._saved.pop(env_key, None)
        if own is not None and (before is None or before[0] != own[0]):
            own[1]()
        try:
            return work(*arguments)
        finally:
            after = self.current()
            if after is not None and (own is not None or before is None or after[0] != before[0]):
                self._saved[env_key], self.seen = (after[0], after[1]()), True


def _loaded_libraries() -> list[tuple[Any, Any, Callable[..., Restore]]]:
    found = []
    for name, function, save in _LIBRARIES:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
            found.append((library, getattr(library, function), save))
    return found
