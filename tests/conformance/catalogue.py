"""The entries of torch's `op_db` and `module_db`, and the cases that each one gives."""

import collections
import copy
import functools
import random

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db, wrapper_set_seed
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

from conformance.cases import VARIANTS, Case, at_special_points

SAMPLES = 8  # Of each entry, chosen to cover its options.
SPECIAL_SAMPLES = 2  # Of those, how many also go to the special points.
LARGE = 400  # Samples with more numbers than this are taken only for an option of their own.


def entries():
    """By name, functions from a seed to an entry's cases and the reasons for those left out."""
    found = {op.full_name: functools.partial(_cases, _OperatorSamples(op)) for op in op_db}
    return found | {
        info.name: functools.partial(_cases, _ModuleSamples(info)) for info in module_db
    }


class _OperatorSamples:
    def __init__(self, op):
        self.op = op
        supported = op.supported_dtypes("cpu")
        wanted = (torch.float64, torch.complex128, torch.int64, torch.float32)
        self.dtype = next((dtype for dtype in wanted if dtype in supported), None)
        self.unusable = None
        if self.dtype is None or op.name.startswith("jiterator"):
            self.unusable = "it needs a GPU"
        elif "empty" in op.name or op.name.startswith("resize"):
            self.unusable = "it returns uninitialised memory"

    def generate(self):
        """Pairs of arguments and what else the call needs."""
        op = self.op
        moves = op.supports_autograd and self.dtype in op.supported_backward_dtypes("cpu")
        moves &= self.dtype != torch.int64
        # `op.sample_inputs` would seed every sample alike.
        for sample in op.sample_inputs_func(op, "cpu", self.dtype, moves):
            yield (sample.input, sample.args, sample.kwargs), sample.output_process_fn_grad

    def build(self, arguments, process):
        """The sample's tensors, and the fields of its case that say how to call it."""
        tensors, rebuild = _take_tensors(arguments)

        def call(tensors):
            first, args, kwargs = rebuild(tensors)
            # These two remove what has no derivative, such as the sign of a singular vector.
            # Entries that draw random numbers come wrapped in `wrapper_set_seed`.
            return process(self.op.gradcheck_wrapper(self.op.op, first, *args, **kwargs))

        names = getattr(getattr(self.op.op, "__code__", None), "co_names", ())
        return tensors, {"call": call, "draws": "wrapper_set_seed" in names}


class _ModuleSamples:
    unusable = None

    def __init__(self, info):
        self.info = info

    def generate(self):
        for training in (True, False) if self.info.train_and_eval_differ else (True,):
            for sample in self.info.module_inputs_func(
                self.info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
            ):
                if given := sample.forward_input:
                    made = sample.constructor_input
                    yield (given.args, given.kwargs, made.args, made.kwargs, training), None

    def build(self, arguments, _):
        args, kwargs, made_args, made_kwargs, training = arguments
        module = self.info.module_cls(*made_args, **made_kwargs).double().train(training)
        before = torch.get_rng_state()
        if self.info.is_lazy:
            module(*args, **kwargs)
            before = torch.get_rng_state()
        copy.deepcopy(module)(*args, **kwargs)
        draws = not torch.equal(before, torch.get_rng_state())
        weights = dict(module.named_parameters()) | dict(module.named_buffers())
        tensors, rebuild = _take_tensors((args, kwargs))
        twin = copy.deepcopy(module)
        buffers = [index for index, w in enumerate(weights.values()) if not w.requires_grad]

        def call_module(module, tensors):
            args, kwargs = rebuild(tensors)
            if draws:
                return wrapper_set_seed(module, *args, **kwargs)
            return module(*args, **kwargs)

        def call(tensors):
            for name, tensor in zip(weights, tensors, strict=False):
                path, _, key = name.rpartition(".")
                owner = twin.get_submodule(path)
                (owner._parameters if key in owner._parameters else owner._buffers)[key] = tensor
            result = call_module(twin, tensors[len(weights) :])
            return result, [tensors[index] for index in buffers]

        fields = {"call": call, "module": module, "call_module": call_module, "draws": draws}
        return [*weights.values(), *tensors], fields


def _take_tensors(tree):
    """The real tensors in a pytree, and how to put others in their places."""
    flat, structure = pytree.tree_flatten(tree, is_leaf=lambda node: isinstance(node, torch.Size))
    places = [index for index, leaf in enumerate(flat) if torch.is_tensor(leaf)]

    def rebuild(tensors):
        filled = list(flat)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = torch.complex(*tensor) if flat[place].is_complex() else tensor
        return pytree.tree_unflatten(filled, structure)

    tensors = [flat[place] for place in places]
    return [torch.stack([t.real, t.imag]) if t.is_complex() else t for t in tensors], rebuild


def _cases(samples, seed):
    skipped = collections.Counter()
    if samples.unusable:
        return [], {samples.unusable: 1}
    # The same samples from several seeds give rows that differ, and stay in the entry's domain.
    draws = []
    for variant in range(VARIANTS):
        random.seed(seed), np.random.seed(seed), _seed_torch(seed, variant)
        draws.append(list(samples.generate()))
    cases = []
    for index in _covering([arguments for arguments, _ in draws[0]], seed):
        try:
            cases.append(_case(samples, draws, index, seed))
        except _Unusable as reason:
            skipped[str(reason)] += 1
        if len(cases) == SAMPLES or skipped.total() == 4 * SAMPLES:
            break
    # A square matrix suits the most points.
    suited = sorted((case for case in cases if case.moving), key=_suitability, reverse=True)
    # At a singular matrix, plain torch's result with this driver varies from call to call.
    suited = [case for case in suited if "driver: gelsy" not in case.label]
    for rank, case in enumerate(suited[:SPECIAL_SAMPLES]):
        cases += at_special_points(case, every_argument=rank % 2 == 1)
    return cases, skipped


def _suitability(case):
    x = case.variants[case.moving[0]][0]
    square = x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1
    return 1 < x.numel() <= LARGE, square, x.dim() > 1


def _seed_torch(seed, variant):
    torch.default_generator.manual_seed(seed * VARIANTS + variant)


class _Unusable(Exception):
    pass


def _case(samples, draws, index, seed):
    built = []
    for variant, drawn in enumerate(draws):
        _seed_torch(seed, variant)
        built.append(samples.build(*drawn[min(index, len(drawn) - 1)]))
    (tensors, fields), form = built[0], lambda tensors: [(t.shape, t.dtype) for t in tensors]
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise _Unusable("it takes a sparse tensor")
    rows = [other if form(other) == form(tensors) else tensors for other, _ in built]
    variants = [[t.detach().contiguous() for t in column] for column in zip(*rows, strict=True)]
    moving = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    label = f"sample {index} {_describe(draws[0][index][0])}"
    case = Case(label, variants=variants, moving=moving, sample=index, **fields)
    try:
        results = case.first_results
    except Exception:
        raise _Unusable("plain torch refuses a contiguous copy of the sample") from None
    if any(result.layout != torch.strided for result in results):
        raise _Unusable("it returns a sparse tensor")
    for argument in range(len(variants)):
        _make_rows_differ(case, argument)
    return case


def _make_rows_differ(case, argument):
    """Vary an argument that the catalogue writes out in full, if the entry accepts that."""
    values = case.variants[argument]
    first = values[0]
    for variant in range(1, VARIANTS):
        if not (first.numel() and torch.equal(values[variant], first)):
            continue
        if first.is_floating_point():
            other = first * (1 - 0.2 * torch.rand_like(first))
        else:
            other = first.roll(variant) if first.dim() else (first.long() // 2).to(first.dtype)
        tensors = [other if i == argument else own[0] for i, own in enumerate(case.variants)]
        try:
            if [result.shape for result in case.results(tensors)] == case.shapes:
                values[variant] = other
        except Exception:  # Offsets must stay sorted, for example.
            continue


def _covering(samples, seed):
    """The samples' indices, each time the one with the most options that none before it had."""
    options = [_options(arguments) for arguments in samples]
    sizes = [_size(arguments) for arguments in samples]
    left = random.Random(seed).sample(range(len(samples)), len(samples))
    seen = collections.Counter()
    while left:
        scores = [
            sum(weight / 4 ** seen[option] for option, weight in options[i].items())
            * (0.3 if sizes[i] == 0 else min(1, LARGE / sizes[i]))
            for i in left
        ]
        best = left.pop(scores.index(max(scores)))
        seen.update(options[best].keys())
        yield best


def _size(arguments):
    sizes = [leaf.numel() for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf)]
    return 0 if 0 in sizes else sum(sizes)


def _options(arguments):
    """What sets a sample apart. A flag or a mode counts for more than a number or a rank."""
    options = {}
    for path, leaf in pytree.tree_leaves_with_path(arguments):
        place = pytree.keystr(path)
        if torch.is_tensor(leaf):
            options[place, leaf.dim(), leaf.dtype, leaf.numel() > 1] = 1
        else:
            options[place] = 2
            options[place, repr(leaf)] = 2 if isinstance(leaf, bool | str) else 0.5
    return options


def _describe(arguments):
    def short(leaf):
        return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}" if torch.is_tensor(leaf) else leaf

    return repr(pytree.tree_map(short, arguments)).replace("'", "")[:200]
