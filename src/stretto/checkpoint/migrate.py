"""Brings what an earlier release stored up to date, so that all other code reads only today's layout.

It works on a checkpoint's JSON, before any tensor is read. Each step fills in only what is missing,
so it does not need to know which release wrote the checkpoint.
"""

import json
from collections.abc import Sequence
from typing import Any

Tree = dict[str, Any]


def migrate(trees: Tree) -> Tree:
    """Update the contents of `state.json` in place, and return them."""
    if "settings" in trees.get("training", {}):
        _fill_format_1(trees["training"])
        _fill(trees["training"], row_wise_layers={}, methods={}, speedups={})
        _fill(trees["training"], changed_attributes={}, augmentation=None)
        _fill(trees["training"]["log"], empty_steps=None)
        _fill(trees["training"], fingerprint=None)
        _rename_lambdas(trees["training"]["experiment"])
    _name_libraries(trees)
    _fill(trees, companions={})
    return trees


def migrate_process(tree: Tree) -> Tree:
    """Update the contents of one process's JSON file in place, and return them."""
    tree.setdefault("shapes_by_phase", {"": tree.get("compiled_shapes")})
    _fill(tree, changed_attributes=None, plugins=None, train_metrics=None)
    migrate_position(tree["data"])
    return tree


def migrate_position(position: Tree | None) -> Tree | None:
    """Update a position in the data in place, and return it."""
    if position is not None and position["kind"] == "indexed":
        position.setdefault("tabled", None)  # Format 1 shuffled with a table, however long the dataset was.
    if position is not None and position["kind"] == "iterable":
        _fill(position, source_at_end=None, seeding="by rank")
    if position is not None and position["kind"] == "stream":
        position.setdefault("tells_samplers", False)
    if position is not None and position["kind"] in ("indexed", "mixture"):
        position.setdefault("holders", None)  # It was shared among all, without a comparison.
    if position is not None and position["kind"] in ("iterable", "list"):
        _fill(position, turn=[0, 1], steps=position["batches"])  # It was taken for the process's own share.
    return position


def migrate_shard(place: Tree, sizes: Sequence[int]) -> Tree:
    """Where a shard of these sizes belongs. Format 1 sharded only by rows, and gave the first row."""
    if "first_row" not in place:
        return place
    origin = [0] * len(sizes)
    box = {"offsets": [place["first_row"], *origin[1:]], "sizes": sizes, "local_offsets": origin}
    return {"shape": place["shape"], "boxes": [box]}


def _fill_format_1(training: Tree) -> None:
    """Give the entries that came with format 2 the values that they would have had."""
    _fill(training, experiment={}, phase_periods={}, data_lead={"epochs": 0, "batches": 0, "carried": 0})
    _fill(training, loose_tensors={}, scheduler_attributes=[], postponed=None, trouble=None)
    _fill(training, step_applied=not training["scaler"]["last_step_skipped"])
    _fill(training["settings"], phases=[], mesh=None)
    _fill(training["clock"], extra_steps=0)
    _fill(log := training["log"], reasons={}, media=[])
    if isinstance(log["in_a_row"], int):  # It is now counted for each phase.
        log["in_a_row"] = {"": log["in_a_row"]}
    for optimizer in training["optimizers"]:
        _fill(optimizer, inner=[], attributes={}, strides={})
    for scheduler in training["schedulers"]["schedulers"]:
        _fill(scheduler, count=0, cuts=[])
    for algorithm in training["algorithms"].values():
        if isinstance(algorithm, dict) and algorithm.keys() >= {"average", "ranges"}:  # EMA and SWA.
            _fill(algorithm, count=None)
    migrate_position(training["data"])


def _fill(tree: Tree, **defaults: Any) -> None:
    for key, value in defaults.items():
        tree.setdefault(key, value)


def _rename_lambdas(experiment: Tree) -> None:
    """The first checkpoints of format 2 describe a lambda by the names that its code mentions."""

    def renamed(loss: Any) -> Any:
        return "<lambda>" if isinstance(loss, str) and loss.startswith("a lambda of") else loss

    if "loss" in experiment:
        losses = experiment["loss"]
        experiment["loss"] = [renamed(loss) for loss in losses] if isinstance(losses, list) else renamed(losses)


def _name_libraries(trees: Tree) -> None:
    """The first checkpoints of format 2 knew only transformers and PEFT, and did not say which a model came from."""
    pretrained = trees.setdefault("pretrained", {})
    if "configs" in trees:
        pretrained.setdefault("", json.dumps({"configs": trees.pop("configs")}))
    for module, text in pretrained.items():
        if "library" in (described := json.loads(text)):
            continue
        base = {"library": "transformers", "configs": described.get("configs", {}), "trained": []}
        if "adapters" in described:
            described |= {"library": "peft", "base": base, "trained": _trained_names(trees, module)}
        pretrained[module] = json.dumps(described if "adapters" in described else base)


def _trained_names(trees: Tree, module: str) -> list[str]:
    """The names of a module's weights that were not frozen. Tied weights have equal entries."""
    weights, prefix = trees["weights"], f"{module}." if module else ""
    frozen = {repr(weights[name]) for name in trees["training"]["frozen"] if name in weights}
    trained = [name for name, entry in weights.items() if repr(entry) not in frozen]
    return [name.removeprefix(prefix) for name in trained if name.startswith(prefix)]
