"""Every name, with its fields, defaults or signature."""

import dataclasses
import enum
import inspect

from common import options, say, sdk


def shape(thing):
    if isinstance(thing, str):
        return thing
    if inspect.isfunction(thing):
        return [
            [item.name, item.kind.name, repr(item.default)] for item in inspect.signature(thing).parameters.values()
        ]
    if issubclass(thing, enum.Enum):
        return {item.name: item.value for item in thing}
    if dataclasses.is_dataclass(thing):
        return [[item.name, default(item)] for item in dataclasses.fields(thing) if item.init]
    if hasattr(thing, "model_fields"):
        return thing().model_dump()
    return {name: shape(member) for name, member in vars(thing).items() if name == "__init__" or name[0] != "_"}


def default(field):
    value = field.default_factory() if callable(field.default_factory) else field.default
    return "required" if value is dataclasses.MISSING else repr(value)


for module in {sdk, options, inspect.getmodule(sdk.Event)}:
    for name in getattr(module, "__all__", ("Step", "TrainJob")):
        say(name, shape(getattr(module, name)))
