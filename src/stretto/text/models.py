"""Loads a pretrained language model with its tokenizer, ready to be fine-tuned."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from stretto import arguments
from stretto.core.modules import dropout_rates
from stretto.errors import ConfigError
from stretto.parallel.devices import Precision, choose_device, resolve_precision

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
"""The options that say where the files are, which the tokenizer needs too."""


class LoadedModel(NamedTuple):
    model: Any
    tokenizer: Any


def load_model(
    name: str,
    *,
    lora: Any = None,
    bits: Literal[4, 8] | None = None,
    task: Literal["causal", "reward"] = "causal",
    **options: Any,
) -> LoadedModel:
    """Loads a pretrained language model and its tokenizer, ready for fine-tuning.

    A tokenizer that has no pad token is set to pad with its end token. A causal mixture of experts is set to train its
    load-balancing loss, unless you pass `output_router_logits=False`. On a CPU without bf16 instructions, the weights
    are loaded in fp32.

    In a run file, load both once under a key that starts with `x-`, and refer to each:

    ```yaml
    x-loaded: {_target_: load_model, name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: 8}
    model: {_ref_: x-loaded.model}
    tokenizer: {_ref_: x-loaded.tokenizer}
    ```

    Args:
        name: A model's name on the Hugging Face Hub, or its folder.
        lora: The rank of a LoRA adapter to add, or a PEFT config. Given a rank, the adapter covers every linear layer
            except the output layer, and its alpha is twice the rank.
        bits: 4 or 8, to quantize the frozen weights with bitsandbytes, as in QLoRA. It needs `lora`.
        task: `"causal"` for a model that predicts the next token. `"reward"` for one with a new head that gives one
            number for each text. With `lora`, that head is trained and saved along with the adapter.
        **options: Options for the model's `from_pretrained`, such as `dtype`, `revision` or `attn_implementation`.

    Returns:
        A named tuple `(model, tokenizer)`.
    """
    if task not in ("causal", "reward"):
        raise ConfigError(f'task must be "causal" or "reward", but got {task!r}.')
    arguments.require("transformers", "text", "load_model")
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    adapter, device = None if lora is None else _adapter_config(lora, task), choose_device("auto")
    fast = resolve_precision(Precision.AMP, device)
    defaults: dict[str, Any] = {"dtype": torch.float32} if fast is Precision.FP32 else {}
    if bits is not None:
        defaults |= {"quantization_config": _quantization(bits, fast, lora is not None), "device_map": {"": device}}
    kind: Any = AutoModelForCausalLM
    if task == "reward":
        kind, defaults["num_labels"] = AutoModelForSequenceClassification, 1
    with _loading(name):
        model = kind.from_pretrained(name, **defaults | options)
        tokenizer = AutoTokenizer.from_pretrained(name, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    if hasattr(model, "peft_config"):
        raise ConfigError(
            f"'{name}' is an adapter, not a whole model. Merge it into its base, as stretto export --merge does, and "
            "load that. To go on training the adapter itself, load its base and pass Checkpoints(weights_from=...)."
        )
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise ConfigError(f"The tokenizer of '{name}' has no pad token and no end token. Give it one, and save it.")
        tokenizer.pad_token = tokenizer.eos_token
    config = model.config.get_text_config()
    if task == "reward":
        config.pad_token_id = tokenizer.pad_token_id  # The reward is read at the last token that is not this one.
    else:
        if model.generation_config.pad_token_id is None:
            model.generation_config.pad_token_id = tokenizer.pad_token_id
        if hasattr(config, "output_router_logits") and "output_router_logits" not in options:
            config.output_router_logits = bool(balancing_weight(model))
    if adapter is not None:
        from peft import get_peft_model

        model = get_peft_model(model, adapter)
    return LoadedModel(model, tokenizer)


def balancing_weight(model: Any) -> float:
    """What a mixture of experts multiplies its router's balancing term by."""
    config = model.config.get_text_config()
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0.0)


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout rate to 0, for good. The model's config keeps the rates, so an export has them.

    Eval mode would not do, because it also turns transformers' activation checkpointing off.
    """
    for module in model.modules():
        vars(module).update(dict.fromkeys(dropout_rates(module), 0.0))


def _adapter_config(lora: Any, task: str) -> Any:
    arguments.require("peft", "text", "load_model(lora=...)")
    from peft import LoraConfig, PeftConfig

    if isinstance(lora, PeftConfig):
        config = copy.deepcopy(lora)  # PEFT writes to it.
    else:
        rank = arguments.count(lora, "lora, unless it is a PEFT config,")
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    config.task_type = "SEQ_CLS" if task == "reward" else "CAUSAL_LM"
    return config


def _quantization(bits: int, precision: Precision, has_adapter: bool) -> Any:
    if bits not in (4, 8):
        raise ConfigError(f"bits must be 4 or 8, but got {bits!r}.")
    if not has_adapter:
        raise ConfigError(f"Weights of {bits} bits can't be trained, so the model needs an adapter. Add lora=8, say.")
    arguments.require("bitsandbytes", "qlora", "load_model(bits=...)")
    from transformers import BitsAndBytesConfig

    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    dtype = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}.get(precision, torch.float32)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"'{name}' can't be loaded as a language model. Give a model's name on the Hugging Face Hub, or a folder "
            f"with its weights and its tokenizer. transformers says: {error}"
        ) from error
