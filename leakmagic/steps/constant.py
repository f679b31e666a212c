"""The base of the constants that we put into the user's code, to be called from there."""

import ctypes
from typing import TYPE_CHECKING

_GET_BUFFER, _IS_A_BASE = 1, 1 << 10  # Py_bf_getbuffer and Py_TPFLAGS_BASETYPE
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_fill_buffer = ctypes.PYFUNCTYPE(_INT, _POINTER, _POINTER, ctypes.c_char_p, ctypes.c_ssize_t, _INT, _INT)(
    ("PyBuffer_FillInfo", ctypes.pythonapi)
)
_new_class = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, ctypes.py_object)(
    ("PyType_FromSpecWithBases", ctypes.pythonapi)
)


class _Slot(ctypes.Structure):
    """`PyType_Slot`."""

    _fields_ = [("slot", _INT), ("function", _POINTER)]


class _Spec(ctypes.Structure):
    """`PyType_Spec`."""

    _fields_ = [("name", ctypes.c_char_p), ("sizes", _INT * 2), ("flags", ctypes.c_uint), ("slots", _POINTER)]


_as_no_bytes = ctypes.PYFUNCTYPE(_INT, _POINTER, _POINTER, _INT)(
    lambda constant, view, flags: _fill_buffer(view, constant, b"", 0, 1, flags)
)
_SLOTS = (_Slot * 2)(_Slot(_GET_BUFFER, ctypes.cast(_as_no_bytes, _POINTER)))
_SPEC = _Spec(f"{__name__}.Buffer".encode(), (0, 0), _IS_A_BASE, ctypes.addressof(_SLOTS))
if TYPE_CHECKING:
    _Base = frozenset[None]
else:  # before Python 3.12, only a class that is made in C can have a buffer
    _Base = _new_class(ctypes.byref(_SPEC), (frozenset,))


class Constant(_Base):
    """Passes for a literal, as a constant must.

    torch's compiler takes it for an empty frozenset. `marshal` refuses a subclass of that, but writes any buffer as
    bytes, so it is an empty buffer too.
    """
