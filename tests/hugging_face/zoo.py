"""Many of transformers' model classes, tiny and random, and a verdict on the gradient of each when its batch is split.

Every batch has four samples. Where labels can be uneven, the first two have many terms and the last two have few.
"""

import re
import traceback
import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

from stretto import Event, Trainer
from stretto.core.modules import BATCH_NORMS
from stretto.data.rows import even_slices, split_rows
from stretto.integrations.padding import predicts_next_token
from tests.processes import rank, run_on
from tests.support import Watch

TOLERANCE = 1e-4
RIGHT = "right"
FAILURES = WRONG, WARNED, CRASHED = "WRONG", "WARNED", "CRASHED"

VOCABULARY, CLASSES, LENGTH, SIDE, FRAMES, MELS = 24, 3, 10, 32, 32, 8
PAD, START, END, IMAGE, FIRST_WORD = range(5)
LENGTHS, TERMS = torch.tensor([10, 9, 4, 3]), torch.tensor([7, 6, 2, 1])

# Each config takes those that it has a field for.
SHARED = {
    name: value
    for value, names in [
        (16, "hidden_size d_model n_embd emb_dim dim embedding_size word_embed_proj_dim pooler_hidden_size"),
        (16, "projection_dim classifier_proj_size decoder_hidden_size encoder_hidden_size image_text_hidden_size"),
        (24, "intermediate_size d_ff d_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim"),
        (8, "head_dim d_head d_kv moe_intermediate_size shared_expert_intermediate_size patch_size"),
        (1, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
        (2, "num_attention_heads num_key_value_heads n_head n_heads num_heads"),
        (2, "encoder_attention_heads decoder_attention_heads num_experts_per_tok"),
        (4, "num_experts num_local_experts"),
        (64, "max_position_embeddings n_positions max_target_positions"),
        (0.3, "initializer_range init_std"),
        (VOCABULARY, "vocab_size decoder_vocab_size"),
        (SIDE, "image_size"),
        (MELS, "num_mel_bins"),
        (PAD, "pad_token_id"),
        (START, "bos_token_id decoder_start_token_id"),
        (END, "eos_token_id sep_token_id"),
        (False, "apply_spec_augment"),
    ]
    for name in names.split()
}
RANDOM = re.compile("drop|jitter")


def words(*shape):
    return torch.randint(FIRST_WORD, VOCABULARY, shape)


def first(counts, values, otherwise=-100):
    """The first `counts` of each row of `values`."""
    return values.masked_fill(torch.arange(values.shape[1]) >= counts[:, None], otherwise)


def text():
    ids = first(LENGTHS, words(4, LENGTH), PAD)
    ids[range(4), LENGTHS - 1] = END
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def causal():
    batch = text()
    return batch | {"labels": first(LENGTHS, batch["input_ids"])}


def masked():
    return text() | {"labels": first(TERMS, words(4, LENGTH))}


def translation():
    return text() | {"labels": first(TERMS, words(4, 7))}


def classes(inputs=text):
    return inputs() | {"labels": torch.tensor([0, 1, 2, -100])}


def scores(inputs=text, shape=(4,)):
    return inputs() | {"labels": torch.rand(shape).round()}


def tags():
    return text() | {"labels": first(TERMS, torch.randint(CLASSES, (4, LENGTH)))}


def choices():
    options = [text() for _ in range(CLASSES)]
    return classes(lambda: {key: torch.stack([each[key] for each in options], 1) for key in options[0]})


def spans(last=(99, 99)):
    """A position beyond the text is ignored."""
    starts, ends = torch.tensor([[1, 5], [4, 7], [1, 2], last]).T.contiguous()
    return text() | {"start_positions": starts, "end_positions": ends}


def pretraining():
    return masked() | {"next_sentence_label": torch.tensor([0, 1, 1, 0])}


def replaced_words():
    return text() | {"labels": torch.randint(2, (4, LENGTH))}


def images():
    return {"pixel_values": torch.randn(4, 3, SIDE, SIDE) + torch.randn(4, 3, 1, 1)}


def hidden_patches():
    return images() | {"bool_masked_pos": first(2 * TERMS, torch.ones(4, 16, dtype=torch.bool), False)}


def segments():
    """The first two images lack a class that the last two have."""
    labels = first(4 * SIDE * TERMS, torch.randint(2, (4, SIDE * SIDE)) + torch.tensor([[0], [0], [1], [1]]), 255)
    return images() | {"labels": labels.view(4, SIDE, SIDE)}


def waves():
    return {"input_values": torch.randn(4, 400)}


def spectra():
    return {"input_features": torch.randn(4, MELS, FRAMES)}


def transcripts(inputs=waves):
    return inputs() | {"labels": first(TERMS, words(4, 7))}


def pairs():
    return text() | images() | {"return_loss": True}


def captions():
    return causal() | images()


def chats(places=16):
    """Text that starts with places for its image."""
    fill = {"input_ids": IMAGE, "attention_mask": 1, "labels": -100}
    return {key: nn.functional.pad(rows, (places, 0), value=fill[key]) for key, rows in causal().items()} | images()


LABELS, ONE_SCORE, DECODER = {"num_labels": CLASSES}, {"num_labels": 1}, {"is_decoder": True}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]} | LABELS
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 4} | LABELS
SEGFORMER = STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}
SEGFORMER |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
PYRAMID = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "pool_scales": [1, 2], "auxiliary_channels": 8} | LABELS
UPERNET = {"pool_scales": [1, 2], "use_auxiliary_head": False} | LABELS
UPERNET["backbone_config"] = STAGES | {"model_type": "convnext", "num_stages": 2, "out_indices": [1, 2]}
WAVES = {"conv_dim": [8, 8], "conv_kernel": [10, 4], "conv_stride": [5, 4], "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
CTC_MEAN, CTC_SUM = WAVES | {"ctc_loss_reduction": "mean"}, WAVES | {"ctc_loss_reduction": "sum"}
WHISPER = {"max_source_positions": FRAMES // 2, "begin_suppress_tokens": None}
TOWERS = {"text_config": {}, "vision_config": {}}
LLAVA = {"text_config": {"model_type": "llama"}, "vision_config": {"model_type": "clip_vision_model"}}
LLAVA |= {"image_token_index": IMAGE, "vision_feature_layer": -1}
pictures, sounds = partial(classes, images), partial(classes, waves)

# By kind: a class's name, perhaps with a variant after a colon; what makes its batch; and its own settings.
KINDS = {
    "causal": [
        ("GPT2LMHeadModel", causal, {}),
        ("GPTNeoXForCausalLM", causal, {}),
        ("GPTJForCausalLM", causal, {"rotary_dim": 4}),
        ("OPTForCausalLM", causal, {}),
        ("BloomForCausalLM", causal, {}),
        ("FalconForCausalLM", causal, {}),
        ("LlamaForCausalLM", causal, {}),
        ("MistralForCausalLM", causal, {}),
        ("Qwen3ForCausalLM", causal, {}),
        ("MistralForCausalLM:window", causal, {"sliding_window": 3}),
        ("Qwen2ForCausalLM", causal, {}),
        ("GemmaForCausalLM", causal, {}),
        ("Gemma2ForCausalLM", causal, {}),
        ("Gemma3ForCausalLM:window", causal, {"sliding_window": 3}),
        ("PhiForCausalLM", causal, {}),
        ("Olmo2ForCausalLM", causal, {}),
        ("SmolLM3ForCausalLM", causal, {}),
        ("Lfm2ForCausalLM:hybrid", causal, {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
        ("Phi3ForCausalLM", causal, {}),
        ("MambaForCausalLM", causal, {"state_size": 4}),
        ("BertLMHeadModel", causal, DECODER),
        ("RobertaForCausalLM", causal, DECODER),
        ("BartForCausalLM", causal, {}),
        ("MarianForCausalLM", causal, {}),
        ("PegasusForCausalLM", causal, {}),
        ("TrOCRForCausalLM", causal, {}),
        ("XLNetLMHeadModel", causal, {}),
        ("XLMWithLMHeadModel", causal, {"pad_index": PAD}),
    ],
    "experts": [
        ("MixtralForCausalLM", causal, {}),
        ("MixtralForCausalLM:router", causal, ROUTER_LOSS),
        ("Qwen2MoeForCausalLM", causal, {}),
        ("Qwen3MoeForCausalLM:router", causal, ROUTER_LOSS),
        ("OlmoeForCausalLM", causal, {}),
        ("OlmoeForCausalLM:router", causal, {"output_router_logits": True}),  # At its own, small, weight.
        ("GraniteMoeForCausalLM", causal, {}),
        ("GptOssForCausalLM:window", causal, {"sliding_window": 3}),
    ],
    "masked": [
        ("BertForMaskedLM", masked, {}),
        ("RobertaForMaskedLM", masked, {}),
        ("DistilBertForMaskedLM", masked, {}),
        ("AlbertForMaskedLM", masked, {}),
        ("DebertaV2ForMaskedLM", masked, {}),
        ("ModernBertForMaskedLM", masked, {"cls_token_id": START}),
        ("MPNetForMaskedLM", masked, {}),
        ("BertForPreTraining", pretraining, {}),
        ("ElectraForPreTraining", replaced_words, {}),
    ],
    "encoder-decoder": [
        ("T5ForConditionalGeneration", translation, {"decoder_start_token_id": PAD}),
        ("MT5ForConditionalGeneration", translation, {}),
        ("BartForConditionalGeneration", translation, {}),
        ("MBartForConditionalGeneration", translation, {}),
        ("MarianMTModel", translation, {}),
        ("PegasusForConditionalGeneration", translation, {}),
        ("M2M100ForConditionalGeneration", translation, {}),
    ],
    "sequence classification": [
        ("BertForSequenceClassification", classes, LABELS),
        ("BertForSequenceClassification:multilabel", partial(scores, shape=(4, CLASSES)), LABELS),
        ("DebertaV2ForSequenceClassification", classes, LABELS),
        ("GPT2ForSequenceClassification", classes, LABELS),
        ("LlamaForSequenceClassification", classes, LABELS),
        ("BartForSequenceClassification", classes, LABELS),
    ],
    "token classification": [
        ("BertForTokenClassification", tags, LABELS),
        ("ElectraForTokenClassification", tags, LABELS),
        ("GPT2ForTokenClassification", tags, LABELS),
        ("Qwen2ForTokenClassification", tags, LABELS),
    ],
    "regression": [
        ("RobertaForSequenceClassification", scores, ONE_SCORE),
        ("Qwen2ForSequenceClassification", scores, ONE_SCORE),
        ("DeiTForImageClassification", partial(scores, images), ONE_SCORE),
    ],
    "multiple choice": [
        ("BertForMultipleChoice", choices, {}),
        ("RobertaForMultipleChoice", choices, {}),
        ("XLNetForMultipleChoice", choices, {}),
    ],
    "question answering": [
        ("BertForQuestionAnswering", spans, {}),
        ("DistilBertForQuestionAnswering", spans, {}),
        ("LlamaForQuestionAnswering", spans, {}),
        ("BartForQuestionAnswering", spans, {}),
        ("RobertaForQuestionAnswering:more-ends", partial(spans, (99, 2)), {}),
        ("BertForQuestionAnswering:all-answered", partial(spans, (0, 1)), {}),
    ],
    "vision": [
        ("ViTForImageClassification", pictures, LABELS),
        ("BeitForImageClassification", pictures, LABELS),
        ("Dinov2ForImageClassification", pictures, LABELS),
        ("SwinForImageClassification", pictures, SWIN),
        ("ResNetForImageClassification", pictures, STAGES),
        ("ConvNextForImageClassification", pictures, STAGES | {"num_stages": 2}),
        ("ViTForMaskedImageModeling", hidden_patches, {"encoder_stride": 8}),
    ],
    "segmentation": [
        ("SegformerForSemanticSegmentation", segments, SEGFORMER),
        ("BeitForSemanticSegmentation", segments, PYRAMID),
        ("Data2VecVisionForSemanticSegmentation", segments, PYRAMID),
        ("UperNetForSemanticSegmentation", segments, UPERNET),
    ],
    "audio": [
        ("Wav2Vec2ForCTC", transcripts, CTC_MEAN),
        ("Wav2Vec2ForCTC:sum", transcripts, CTC_SUM),
        ("HubertForCTC", transcripts, CTC_MEAN),
        ("WavLMForCTC", transcripts, CTC_MEAN),
        ("WhisperForConditionalGeneration", partial(transcripts, spectra), WHISPER),
        ("WhisperForAudioClassification", partial(classes, spectra), WHISPER | LABELS),
        ("Wav2Vec2ForSequenceClassification", sounds, WAVES | LABELS),
        ("HubertForSequenceClassification", sounds, WAVES | LABELS),
    ],
    "multimodal": [
        ("CLIPModel", pairs, TOWERS),
        ("SiglipModel", pairs, TOWERS),
        ("LlavaForConditionalGeneration", chats, LLAVA),
        ("VipLlavaForConditionalGeneration", chats, LLAVA | {"vision_feature_layers": [-1]}),
        ("BlipForConditionalGeneration", captions, TOWERS),
        ("GitForCausalLM", captions, {"vision_config": {}}),
    ],
}
CASES = {name: (kind, batch, settings) for kind, rows in KINDS.items() for name, batch, settings in rows}


def tiny_settings(config_class, own):
    """The shared sizes, no randomness, and then the case's `own` settings. A dict among those is a config in turn."""
    fields = config_class().to_dict()
    settings = {name: value for name, value in SHARED.items() if name in fields}
    settings |= {name: 0.0 for name, value in fields.items() if RANDOM.search(name) and type(value) in (int, float)}
    for name, value in own.items():
        if isinstance(value, dict):
            inner = hf.CONFIG_MAPPING[value["model_type"]] if "model_type" in value else config_class.sub_configs[name]
            value = tiny_settings(inner, value)
        settings[name] = value
    return settings


def build(name, padding=None):
    """The model, in training mode but for BatchNorm, and its batch. Each call gives the same.

    With `padding`, "right" or "left", rows of text share prefixes and are padded on that side.
    """
    _, make_batch, own = CASES[name]
    model_class = getattr(hf, name.partition(":")[0])
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**tiny_settings(model_class.config_class, own))).train()
    batch = make_batch() if padding is None else with_prefixes(make_batch(), padding, predicts_next_token(model))
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # Some rates are in no config.
            module.p = 0.0
    for parameter in model.parameters():
        if not parameter.any():  # Under a LayerNorm, the gradient of a class token of zeros would drown all the others.
            nn.init.normal_(parameter, std=0.1)
    freeze_batch_norms(model, batch)
    return model, batch


def with_prefixes(batch, padding, is_causal):
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if ids is None or mask is None or ids.shape != (4, LENGTH):
        return batch
    ids[:, :2], ids[1, :5] = ids[0, :2].clone(), ids[0, :5].clone()
    if padding == "right":
        return batch
    if is_causal:
        batch["labels"][:, 0] = -100  # It would be predicted from padding.
    gaps = (LENGTH - mask.sum(1)).tolist()
    moved = {
        name: torch.stack([row.roll(gap) for row, gap in zip(field, gaps, strict=True)])
        for name, field in batch.items()
        if getattr(field, "shape", None) == ids.shape
    }
    return batch | moved


def freeze_batch_norms(model, batch):
    """At the statistics of `batch`. With those that they start with, a deep network's signal dies or explodes."""
    if norms := [module for module in model.modules() if isinstance(module, BATCH_NORMS)]:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model(**batch)
        for norm in norms:
            norm.eval()


def gradient(model):
    return torch.cat([(0 * each if each.grad is None else each.grad).detach().flatten() for each in model.parameters()])


def plain_gradient(name, padding=None):
    model, batch = build(name, padding)
    model(**batch).loss.backward()
    return gradient(model)


def trainer_gradient(name, grad_accum=2, padding=None):
    """The gradient of the Trainer's first step, what was warned of, and the speed-ups that were used.

    Several processes each take their share of the rows.
    """
    model, batch = build(name, padding)
    processes, samples = dist.get_world_size() if dist.is_initialized() else 1, len(LENGTHS)
    (share,) = split_rows(batch, [even_slices(samples, processes)[rank()]], samples)
    watch = Watch(Event.BEFORE_STEP, lambda state: gradient(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = Trainer(
            model=model,
            optimizers=torch.optim.SGD(model.parameters(), lr=1e-3),
            train_dataloader=[share],
            max_duration="1ba",
            grad_accum=grad_accum,
            callbacks=watch,
            device="cpu",
            progress=False,
        )
        trainer.fit()
    (found,) = watch.seen
    used = re.findall(r"(Distinct tokens|Needed logits): on(?!\. 0%)", trainer.explain())
    return found, [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)], used


@dataclass(frozen=True)
class Result:
    """`detail` is the warning, or the traceback."""

    verdict: str
    error: float = float("nan")
    detail: str = ""
    speedups: tuple[str, ...] = ()


def verdict(error, warned):
    if error < TOLERANCE:  # NaN is not.
        return WARNED if warned else RIGHT
    return WRONG


def judge(name, padding=None):
    """Compares the Trainer's gradient with plain torch's. The batch is split in two, unless `padding` is given."""
    try:
        expected = plain_gradient(name, padding).double()
        assert 0 < expected.norm() < torch.inf, "Plain torch gives this case no gradient to compare with."
        found, messages, used = trainer_gradient(name, 1 if padding else 2, padding)
        error = ((found - expected).norm() / expected.norm()).item()
    except Exception:
        return Result(CRASHED, detail=traceback.format_exc())
    return Result(verdict(error, bool(messages)), error, "\n".join(messages), tuple(used))


def judge_on(processes, names):
    """A result for each case. With several processes, it is that of the first which fails, if any does."""
    if processes == 1:
        return list(map(judge, names))
    by_rank = run_on(processes, judge_on, 1, names, timeout=60 + 10 * len(names))
    return [max(results, key=lambda result: result.verdict != RIGHT) for results in zip(*by_rank, strict=True)]
