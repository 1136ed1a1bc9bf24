from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Slot(_message.Message):
    __slots__ = ["data", "dims", "type"]
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    BOOL: Slot.Type
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    FP16: Slot.Type
    FP32: Slot.Type
    FP64: Slot.Type
    INT16: Slot.Type
    INT32: Slot.Type
    INT64: Slot.Type
    INT8: Slot.Type
    SIZE_T: Slot.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    UINT8: Slot.Type
    data: bytes
    dims: _containers.RepeatedScalarFieldContainer[int]
    type: Slot.Type
    def __init__(self, type: _Optional[_Union[Slot.Type, str]] = ..., dims: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Slots(_message.Message):
    __slots__ = ["slots"]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ...) -> None: ...
