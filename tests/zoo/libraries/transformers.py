"""The base model of every architecture in transformers, shrunk to a toy size."""

import copy
import dataclasses
import functools

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from zoo import arrays, remedies
from zoo.entry import Entry, LeftOut
from zoo.toys import configs, inputs

MOST_NUMBERS = 3_000_000  # In the weights and buffers, and again in the inputs.
MOST_TENSORS = 1000
# These predict how long each sound lasts, so the shapes of their results depend on values.
SPEECH_SYNTHESIZERS = {"fastspeech2_conformer", "fastspeech2_conformer_with_hifigan", "vits"}
# In float32, one unit of rounding in the weights changes plain torch's later gradients entirely.
CHAOTIC = {"vits"}
# In train mode LayerDrop skips layers at random, and each leaves its place in the cache empty.
WITHOUT_CACHE = remedies.refusal(r"has structure", "use_cache=False", static={"use_cache": False})

transformers.logging.set_verbosity_error()


def find_entry(model_type):
    """The first recipe and inputs with which plain torch gives finite results."""
    try:
        names = MODEL_MAPPING_NAMES[model_type]
        model_class = getattr(transformers, names if isinstance(names, str) else names[0])
        default = transformers.CONFIG_MAPPING[model_type]()
    except Exception as error:
        raise LeftOut(f"It has no default configuration: {_one_line(error)}") from error
    refusals = remedies.EXAMPLES, remedies.CALL_ONCE, WITHOUT_CACHE
    if model_type in SPEECH_SYNTHESIZERS:
        refusals += (remedies.PAD_AND_MASK,)
    reasons = []
    for recipe in configs.RECIPES:
        try:
            entry = _with_inputs(_builder(model_class, configs.shrink(default, recipe)), refusals)
            return _in_float64(entry) if model_type in CHAOTIC else entry
        except LeftOut as error:
            reasons.append(str(error))
        except ImportError as error:
            raise LeftOut(f"It needs another library: {_one_line(error)}") from error
        except Exception as error:
            reasons.append(f"It does not shrink: {_one_line(error)}")
    raise LeftOut(reasons[0])


def _in_float64(entry):
    return dataclasses.replace(entry, build=lambda: entry.build().double(), x64=True)


def _builder(model_class, config):
    build = lambda: _without_zero_weights(model_class(copy.deepcopy(config)))
    with torch.device("meta"):
        net = model_class(copy.deepcopy(config))
    sizes = [tensor.numel() for tensor in (*net.parameters(), *net.buffers())]
    if sum(sizes) > MOST_NUMBERS or len(sizes) > MOST_TENSORS:
        raise LeftOut(f"It stays large: {sum(sizes):,} numbers in {len(sizes)} tensors")
    return build


@torch.no_grad()
def _without_zero_weights(net):
    """A gate or scale that starts at zero would hide its whole branch from every comparison."""
    for weight in net.parameters():
        if weight.is_floating_point() and not weight.any():
            weight.normal_(std=0.02)
    return net


def _with_inputs(build, refusals):
    # The gradient check compares values too. The other libraries' entries cover eager calls.
    entry = Entry(build, None, omits=("value",), refusals=refusals)
    net, problems = entry.new_module(), []
    for draw in inputs.candidates(net):
        if problem := _problem(net, draw):
            problems.append(problem)
        else:
            return dataclasses.replace(entry, draw=draw, draw_floats=_embedded(net, draw))
    if not problems:
        raise LeftOut("It takes no text, image or sound")
    raise LeftOut(f"It fails in plain torch: {problems[0]}")


def _embedded(net, draw):
    if any(tensor.is_floating_point() for tensor in draw().kwargs.values()):
        return None
    try:
        width = net.get_input_embeddings().embedding_dim
    except (AttributeError, NotImplementedError):
        return None
    embedded = functools.partial(inputs.with_embeddings, draw, width)
    return None if _problem(net, embedded) else embedded


@torch.no_grad()
def _problem(net, draw):
    try:
        kwargs = draw().kwargs
        if sum(tensor.numel() for tensor in kwargs.values()) > MOST_NUMBERS:
            return "its inputs stay large"
        results = arrays.by_path(net(**kwargs)).values()
    except Exception as error:
        return _one_line(error)
    if not results or any(result.isnan().any() for result in results):
        return "its results are empty or not numbers"
    return None


def _one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:250]


ENTRIES = {name: functools.partial(find_entry, name) for name in MODEL_MAPPING_NAMES}
