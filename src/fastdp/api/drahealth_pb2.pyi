from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Health(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNKNOWN: _ClassVar[Health]
    HEALTHY: _ClassVar[Health]
    UNHEALTHY: _ClassVar[Health]
UNKNOWN: Health
HEALTHY: Health
UNHEALTHY: Health

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HealthList(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceHealth]
    def __init__(self, devices: _Optional[_Iterable[_Union[DeviceHealth, _Mapping]]] = ...) -> None: ...

class DeviceHealth(_message.Message):
    __slots__ = ("device", "health", "updated", "timeout_seconds", "message")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    device: DeviceName
    health: Health
    updated: int
    timeout_seconds: int
    message: str
    def __init__(self, device: _Optional[_Union[DeviceName, _Mapping]] = ..., health: _Optional[_Union[Health, str]] = ..., updated: _Optional[int] = ..., timeout_seconds: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class DeviceName(_message.Message):
    __slots__ = ("pool", "device")
    POOL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    pool: str
    device: str
    def __init__(self, pool: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...
