"""CUDA's streams and events on a CPU, with vector clocks that show a missing wait.

A clock says how far each stream's work is known to have come. Every tensor's memory remembers the
tick of its last write, and whoever uses it must have a clock that has reached that tick.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Machine:
    """`ignored` names one kind of synchronisation that is to have no effect."""

    def __init__(self, ignored=None):
        self.ignored = ignored
        self.faults = []
        self.host = Counter()
        self.default = self.current = Stream(self)
        self._memories = {}

    @contextmanager
    def installed(self):
        stand_ins = {
            "Stream": lambda: Stream(self),
            "Event": lambda **_: Event(self),
            "stream": self._on_stream,
            "current_stream": lambda: self.current,
            "get_device_name": lambda: "stand-in",
        }

        def record_stream(tensor, stream):
            direction = "upload" if stream is self.default else "download"
            if self.ignored != f"record in {direction}":
                self.memory_of(tensor).announced.add(stream)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
            stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", record_stream))
            stack.enter_context(_Transfers(self))
            stack.enter_context(_Kernels(self))
            yield self
        for memory in self._memories.values():
            if not memory.is_on_host and memory.users - memory.announced:
                self.faults.append("memory could be reused while another stream reads it")

    def memory_of(self, tensor):
        """The storage is kept, so that its address is never used again."""
        storage = tensor.untyped_storage()
        new = SimpleNamespace(
            storage=storage, write=None, is_on_host=False, users=set(), announced={self.current}
        )
        return self._memories.setdefault(storage.data_ptr(), new)

    def check_read(self, tensor, clock, reader):
        if (write := self.memory_of(tensor).write) and clock[write[0]] < write[1]:
            self.faults.append(f"{reader} reads what may not have been written")

    @contextmanager
    def _on_stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


class Stream:
    def __init__(self, machine):
        self.machine, self.clock = machine, Counter()

    def wait_stream(self, other):
        direction = "upload" if self is self.machine.default else "download"
        if self.machine.ignored != f"wait in {direction}":
            self.clock |= other.clock


class Event:
    def __init__(self, machine):
        self.machine = machine

    def record(self):
        self.clock = self.machine.current.clock.copy()

    def synchronize(self):
        if self.machine.ignored != "wait on the host":
            self.machine.host |= self.clock

    def elapsed_time(self, other):
        return 1.0


class _Kernels(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        machine, stream = self.machine, self.machine.current
        result = operation(*args, **(kwargs or {}))
        if operation.is_view or not any(map(torch.is_tensor, tree_leaves(args))):
            return result
        stream.clock |= machine.host
        stream.clock[stream] += 1
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            machine.check_read(tensor, stream.clock, "a stream")
            machine.memory_of(tensor).users.add(stream)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            machine.memory_of(tensor).write = stream, stream.clock[stream]
        return result


class _Transfers(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self.machine, dict(kwargs or {})
        if function is torch.Tensor.numpy:
            machine.check_read(args[0], machine.host, "the host")
        if function is torch.Tensor.to and kwargs.get("non_blocking"):
            copy = args[0].clone()
            machine.memory_of(copy).is_on_host = args[1] == "cpu"
            return copy
        is_pinned = kwargs.pop("pin_memory", False)
        result = function(*args, **kwargs)
        if is_pinned:
            machine.memory_of(result).is_on_host = True
        return result
