"""The reference: a twin of the entry's module, called in plain torch."""

import functools
import operator

import torch

from zoo import arrays, generators
from zoo.entry import Way


class Plain:
    """Has the methods of `Bridged`, so that one check drives both.

    Weights and inputs move by `jitter` units of rounding. How far the results then
    move tells the judge how closely any two right implementations can agree.
    """

    def __init__(self, entry, way, training=False, jitter=0):
        self.entry, self.way, self.jitter = entry, way, jitter
        self.drew = False
        self._start(training)

    def value(self, index):
        results = self._call(self._batch(index), index)
        return self._finish(result=results)

    # Plain torch has nothing to trace.
    newly_traced_value = value

    def gradient(self, index):
        batch = self._batch(index)
        floats = {} if self.entry.constant_inputs else arrays.floats(arrays.by_path(batch))
        sources = {path: tensor.requires_grad_() for path, tensor in floats.items()}
        if self.way is Way.WRAP_MODULE:
            sources |= self._trainable()
        results = self._call(batch, index)
        terms = [
            (result * torch.from_numpy(arrays.loss_weights(result.shape))).sum()
            for result in results.values()
            if result.requires_grad
        ]
        found = [None] * len(sources)
        if terms and sources:
            found = torch.autograd.grad(sum(terms), [*sources.values()], allow_unused=True)
        self._gradients = {
            name: torch.zeros_like(source) if gradient is None else gradient
            for (name, source), gradient in zip(sources.items(), found, strict=True)
        }
        return self._finish(result=results, gradient=self._gradients)

    @torch.no_grad()
    def step(self, rate):
        # `torch.optim.SGD` rounds once where `Bridged.step` rounds twice, which can break a tie in
        # a `topk` the other way.
        for name, weight in self._trainable().items():
            weight -= rate * self._gradients[name]

    def rows(self, indices):
        rows = []
        for index in indices:
            if self.entry.stateful:
                self._start(self.net.training)
            rows.append(self._call(self._batch(index), index))
        stacked = {path: torch.stack([row[path] for row in rows]) for path in rows[0]}
        return arrays.observation(result=stacked)

    def _start(self, training):
        self.net = self.entry.new_module(training)
        self._first_buffers = {k: v.clone() for k, v in arrays.buffers(self.net).items()}
        self._shake(self._trainable().values())

    def _trainable(self):
        return {name: p for name, p in self.net.named_parameters() if p.requires_grad}

    def _batch(self, index):
        batch = self.entry.batch(index)
        self._shake(arrays.floats(arrays.by_path(batch)).values())
        return batch

    @torch.no_grad()
    def _shake(self, tensors):
        for tensor in tensors if self.jitter else ():
            if not torch.nn.parameter.is_lazy(tensor):
                spread = self.jitter * torch.finfo(tensor.dtype).eps
                tensor.mul_(1 + spread * torch.randn_like(tensor))

    def _call(self, batch, index):
        generators.follow_key(index)
        before = generators.fingerprint()
        call = functools.partial(self.net, **self.entry.static)
        output = self.entry.program(call, self.net, *batch.args, **batch.kwargs)
        self.drew |= generators.fingerprint() != before
        return arrays.results_of(self.entry, output)

    def _finish(self, **groups):
        if self.way is Way.FROZEN:  # The manual says that its buffers' updates are dropped.
            for name, tensor in self._first_buffers.items():
                owner, _, attribute = name.rpartition(".")
                setattr(self.net.get_submodule(owner), attribute, tensor.clone())
        names = [*self._first_buffers, *self.entry.module_options.get("mutable", ())]
        state = {name: operator.attrgetter(name)(self.net) for name in names}
        return arrays.observation(**groups, state=state)
