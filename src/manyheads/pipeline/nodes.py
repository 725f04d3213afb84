"""Building what a setting's `_target_` names. Hydra's `instantiate` would interpolate users' text a second time."""

import inspect
import pkgutil
from functools import partial
from typing import Any

from manyheads.errors import InputError, listed
from manyheads.pipeline.settings import Node


def target_of(node: Node) -> Any:
    """A class or function, or an object that is built already."""
    if (target := node.get("_target_")) is None:
        raise InputError(f"the arguments {listed(list(node))} are given, but not what they are for; name that too.")
    try:
        found = pkgutil.resolve_name(target) if isinstance(target, str) else target
        # manyheads.data.mnist names a file and also the function that its package exports.
        return pkgutil.resolve_name(":".join(target.rsplit(".", 1))) if inspect.ismodule(found) else found
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot find _target_ {target!r}: {error}") from error


def is_built(node: Node) -> bool:
    target = target_of(node)
    return not (isinstance(target, type | partial) or inspect.isroutine(target))


def bound(node: Node) -> partial[Any]:
    """The target, with the node's other entries as its arguments."""
    function, arguments = target_of(node), {name: value for name, value in node.items() if name != "_target_"}
    try:
        inspect.signature(function).bind_partial(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call _target_ {node['_target_']!r}: {error}") from error
    return partial(function, **arguments)


def build(node: Node, **offered: Any) -> Any:
    """Call the target, adding those of the `offered` arguments that it names and the node does not set."""
    if is_built(node):
        return target_of(node)
    signature = inspect.signature(function := bound(node))
    arguments = {name: value for name, value in offered.items() if name in signature.parameters and name not in node}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call _target_ {node['_target_']!r}: {error}. Add it with a plus.") from error
    return function(**arguments)
