"""The others that use the GPU, each modelled on its source, and the real bridge put among them."""

import collections
import random
import sys
import threading
import types

import torch

from rehearsal.machine import Collective, Hardware, Machine, Memory, Stream
from rehearsal.simulated_torch import GPUS, Engine, Kernels, TorchCuda, poison
from torch2jax import _settings
from torch2jax._jax import lowering
from torch2jax._programs import repeats
from torch2jax._runtime.runner import Runner
from torch2jax._torch import devices, late_checks, torch_private
from torch2jax._tracing import probe


class _GpuBuffers:
    """XLA's buffers as `cpp/buffers.h` gives them on a GPU: never copied, nor written directly."""

    def __init__(self, cuda, buffers):
        self._cuda, self._buffers = cuda, buffers

    def inputs(self, copied_bytes, skipped=0):
        inputs = self._buffers.inputs(0, skipped)
        return inputs[:skipped] + list(map(self._cuda.borrow, inputs[skipped:]))

    def uncopied(self, copied_bytes, skipped):
        return self._buffers.uncopied(0, skipped)

    def extent(self, index):
        return self._buffers.extent(index)

    def changed(self, first, copied_bytes):
        return []

    def output(self, index):
        return self._cuda.borrow(self._buffers.output(index))

    def try_write(self, index, result):
        return False


class Xla:
    """Has a compute stream and a stream for collectives on each GPU, as in `collective_thunk.cc`.

    The kernel before a custom call writes its operands. The kernel after it reads its results, and
    reuses its operands' memory. XLA waits for neither.
    """

    def __init__(self, cuda):
        self._cuda, machine = cuda, cuda.machine
        self._compute = [Stream(machine, n, "XLA's compute stream") for n in range(GPUS)]
        self._collective = [Stream(machine, n, "XLA's collective stream") for n in range(GPUS)]
        cuda.external = dict(enumerate(self._compute, 1))
        # With this many GPUs, each call runs between the start and the end of a collective.
        self.overlaps_collectives_of = 0
        self.before_collective = lambda ordinal: None
        self._calls = collections.Counter()
        self._collectives = {}

    def custom_call(self, run, runner, buffers, ordinal, _, *rest):
        compute = self._compute[ordinal]
        results = [buffers.output(index) for index in range(len(runner.program.outputs))]
        lent = {x.data_ptr(): Memory("an operand") for x in buffers.inputs(0)}
        operands = list(lent.values())
        for result in results:
            if result.data_ptr() not in lent:  # Else it shares an operand's buffer.
                lent[result.data_ptr()] = Memory("a result")
                poison(result)
        compute.launch("the producer", writes=lent.values())
        self._start_collective(ordinal)
        self._cuda.thread.lent = lent
        try:
            run(runner, _GpuBuffers(self._cuda, buffers), ordinal, ordinal + 1, *rest)
        finally:
            self._cuda.thread.lent = None
            compute.wait_stream(self._collective[ordinal])
            if not compute.launch("the consumer", lent.values(), operands):
                for result in results:
                    poison(result)

    def _start_collective(self, ordinal):
        if self.overlaps_collectives_of:
            self.before_collective(ordinal)
            self._calls[ordinal] += 1
            fresh = Collective(self.overlaps_collectives_of)
            self._collective[ordinal].wait_stream(self._compute[ordinal])
            collective = self._collectives.setdefault(self._calls[ordinal], fresh)
            self._cuda.machine.join(collective, self._collective[ordinal])


class Rehearsal(Hardware):
    """While `patch` lasts, every call takes the CUDA path."""

    def __init__(self, patch):
        self.machine = Machine()
        self.cuda = cuda = TorchCuda(self.machine)
        self.xla = Xla(cuda)
        self._rnn_state = None

        simulated = types.SimpleNamespace(**vars(torch))
        simulated.cuda, simulated.empty = cuda, cuda.empty
        simulated.device = lambda *_: torch.device("cpu")
        for module in (devices, late_checks):
            patch.setattr(module, "torch", simulated)
        patch.setattr(late_checks, "_pending", {})
        # This keeps a tensor for each torch device, and here all GPUs are the same one.
        patch.setattr(repeats, "_weights", repeats._weights.__wrapped__)
        patch.setattr(lowering, "_is_cuda", lambda _: True)
        # The handler has these two for the CPU only.
        patch.setattr(_settings, "DISABLED", _settings.DISABLED | {"native_path", "worker_thread"})
        device_for = devices.device_for
        for name, module in list(sys.modules.items()):
            if name.startswith("torch2jax.") and vars(module).get("device_for") is device_for:
                patch.setattr(module, "device_for", lambda _: device_for(torch.device("cuda", 0)))

        run, prepare_thread, values = Runner.run, devices.Cuda.prepare_thread, probe._values

        def custom_call(*args):
            if sys.gettrace() is None:  # XLA's threads are not Python's, so coverage misses them.
                sys.settrace(threading.gettrace())
            self.xla.custom_call(run, *args)

        kernels = Kernels(cuda)  # Torch 2.10 crashes on popping a mode that nothing else holds.

        def with_kernels(device, as_default):
            prepare_thread(device, as_default)
            torch._C._push_on_torch_dispatch_stack(kernels)  # The bridge takes it off again.

        def stand_ins(*args):
            tensors = [tensor.clone() for tensor in values(*args)]
            for tensor in tensors:
                cuda.allocate(tensor)
            return tensors

        patch.setattr(probe, "_values", stand_ins)
        patch.setattr(Runner, "run", custom_call)
        patch.setattr(devices.Cuda, "prepare_thread", with_kernels)
        self.engine = Engine(cuda, torch.autograd.Variable._execution_engine)
        patch.setattr(torch.autograd.Variable, "_execution_engine", self.engine)
        self._patch_tensors(patch)
        self._patch_draws(patch)

    def _patch_draws(self, patch):
        """Dropout is one kernel, and whatever saves or seeds a generator includes the GPU's."""
        cuda, dropout = self.cuda, torch.dropout
        get_state, set_state = torch.get_rng_state, torch.set_rng_state

        def fused_dropout(x, p, train):
            if train and 0 < p < 1 and x.numel() and not x.is_cpu:
                return torch.native_dropout(x, p, train)[0]
            return dropout(x, p, train)

        def get_both():
            state = get_state()
            state.on_gpu = cuda.generator.get_state()
            return state

        def set_both(state):
            set_state(state)
            cuda.generator.set_state(getattr(state, "on_gpu", cuda.generator.get_state()))

        patch.setattr(torch._VF, "dropout", fused_dropout, raising=False)
        patch.setattr(torch, "get_rng_state", get_both)
        patch.setattr(torch, "set_rng_state", set_both)
        patch.setattr(torch.cuda, "manual_seed_all", cuda.manual_seed_all)

    def _patch_tensors(self, patch):
        """The ways to the host that pass no dispatcher."""
        cuda, base = self.cuda, torch._C.TensorBase

        def tolist(tensor):
            cuda.read_on_host(tensor)
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                return base.tolist(tensor)

        def cpu(tensor):
            if cuda.memory_of(tensor) is None:
                return tensor
            cuda.read_on_host(tensor)
            with torch._C._DisableTorchDispatch():
                return tensor.clone()

        patch.setattr(torch.Tensor, "tolist", tolist)
        patch.setattr(torch.Tensor, "cpu", cpu)
        patch.setattr(torch.Tensor, "is_cpu", property(lambda x: cuda.memory_of(x) is None))

    def catch_up(self):
        """Let the GPUs finish, as `block_until_ready` would. This is no wait of a step's."""
        for ordinal in range(GPUS):
            self.machine.synchronize(ordinal, counts=False)

    def keops(self, formula, *tensors):
        """As `keops_nvrtc.cpp`: a launch on the NULL stream, `cuCtxSynchronize` with the GIL."""
        cuda, ordinal = self.cuda, self.cuda.current_device()
        assert all(tensor.data_ptr() and not tensor.is_cpu for tensor in tensors)
        with torch._C._DisableTorchDispatch():
            result = formula(*tensors)
        reads, writes = list(map(cuda.memory_of, tensors)), [cuda.allocate(result)]
        if not cuda.default_stream(ordinal).launch("KeOps", reads, writes):
            poison(result)
        self.machine.synchronize(ordinal, holds_gil=True)
        return result

    def cudnn_rnn_dropout(self, x):
        """As `get_dropout_state` in `cudnn/RNN.cpp`: it draws a state only after a reseed."""
        generator = self.cuda.generator
        if generator.resets_rnn_state or self._rnn_state is None:
            self._rnn_state = random.Random(torch.empty((), dtype=torch.int64).random_().item())
            generator.resets_rnn_state = False
        return x * torch.tensor(self._rnn_state.choices((0.0, 2.0), k=len(x)))


class _GpuKeys:
    """An operator's dispatch keys, which deny being the CPU's."""

    def __init__(self, keys):
        self._keys = keys

    def has(self, key):
        return key != torch._C.DispatchKey.CPU and self._keys.has(key)

    def __sub__(self, other):
        return self._keys - other


def hide_the_cpu_from_draws():
    """For the whole process, since the bridge registers its kernels once."""
    run = torch_private.DrawKernels._run

    def on_gpu(self, operator, keys, /, *args, **kwargs):
        return run(self, operator, _GpuKeys(keys), *args, **kwargs)

    # Or a warning that names the user's line would name this one.
    on_gpu.__code__ = on_gpu.__code__.replace(co_filename=torch_private.__file__)
    torch_private.DrawKernels._run = on_gpu
