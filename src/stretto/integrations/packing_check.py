"""Finds out whether a causal model of transformers gives each packed document the outputs that it has alone."""

import inspect
from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

from stretto.core.rewind import Rewind

_CARRYING_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}
_LENGTH = 4
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.05
"""As shares of what other tokens do to the outputs. A mixture of experts rounds a token by those that are beside it."""
_PAD = "Pad the documents instead."
EDGE_ARGUMENTS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The arguments in which a call can say where its packed documents begin and end."""

Findings = dict[tuple[bool, bool], str | None]
"""Why a model joins documents, by whether the call `has_edges` and whether its positions start from 0."""


def why_model_joins_documents(model: Any, given: Mapping[str, Any]) -> str | None:
    """Why the model can't take packed documents, and the remedy. `given` has the arguments of a call on some."""
    if not has_edges(given):
        if _CARRYING_LAYERS.intersection(getattr(model.config.get_text_config(), "layer_types", None) or ()):
            return f"has recurrent or convolutional layers, which run on across the joins. {_PAD}"
        if not any(_takes_positions(module) for module in model.modules()):
            return f"doesn't read position_ids. {_PAD}"
    try:
        with Rewind([model], device=given["position_ids"].device).undoing(), torch.no_grad():
            return _try_two_documents(model.eval(), given)
    except Exception as error:
        error.add_note("Raised while the model was tried on two short documents, to check that it keeps them apart.")
        raise


def has_edges(given: Mapping[str, Any]) -> bool:
    """Whether a call says where the documents end by more than their positions."""
    return given.get("seq_idx") is not None or given.get("cu_seq_lens_q") is not None


def try_in_advance(model: Any) -> Findings:
    """`why_model_joins_documents` for every kind of call, where it can't wait for the first packed batch.

    It makes the same passes on every process, and a model that is never given packed documents may fail them.
    """
    device = next(model.parameters()).device

    def why(with_edges: bool, from_zero: bool) -> str | None:
        given = {"position_ids": torch.tensor([0 if from_zero else 2], device=device)}
        try:
            return why_model_joins_documents(model, given | dict.fromkeys(EDGE_ARGUMENTS if with_edges else (), True))
        except Exception as error:
            return f"could not be tried on two short documents ({type(error).__name__}: {error}). {_PAD}"

    kinds = list(product((False, True), (False, True)))
    return dict.fromkeys(kinds) if why(False, True) is None else {kind: why(*kind) for kind in kinds}


def _takes_positions(module: Any) -> bool:
    return hasattr(module, "save_pretrained") and "position_ids" in inspect.signature(type(module).forward).parameters


def _try_two_documents(model: Any, given: Mapping[str, Any]) -> str | None:
    """All the calls have one shape, so outputs that should be equal are rounded alike."""
    device, start = given["position_ids"].device, max(0, int(given["position_ids"].min()))
    vocabulary = model.config.get_text_config().vocab_size
    first, other, second = ((torch.arange(3 * _LENGTH, device=device) + 3) % vocabulary).view(3, 1, _LENGTH)
    places, edges = torch.arange(2 * _LENGTH, device=device)[None], _LENGTH * torch.arange(3, device=device).int()
    joins = {
        "position_ids": start + places % _LENGTH,
        "seq_idx": (places // _LENGTH).int(),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), _LENGTH),
    }
    joins = {name: value for name, value in joins.items() if given.get(name) is not None}

    def outputs(leading: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        found = model.forward(input_ids=torch.cat([leading, second], dim=1), use_cache=False, **arguments)[0]
        return tuple(found[0, -2 * _LENGTH :].float().chunk(2)) if found.ndim == 3 else ()

    if not (packed := outputs(first, **joins)):
        base = model.base_model  # The head pools the tokens.
        return None if base is model else _try_two_documents(base, given)
    changed = outputs(other, **joins)
    is_half = torch.is_autocast_enabled(device.type) or any(weight.itemsize < 4 for weight in model.parameters())
    limit = (_HALF_TOLERANCE if is_half else _TOLERANCE) * (packed[0] - changed[0]).norm()
    if (packed[1] - changed[1]).norm() > limit:
        return f"lets each document attend to those before it. {_PAD}"
    if start == 0 and (packed[0] - outputs(first)[0]).norm() > limit:
        return f"doesn't number a document's positions from 0. {_PAD}"
    return None
