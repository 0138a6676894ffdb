"""What is known of torch_geometric's graphs, which are objects and not containers. The library is never imported."""

import sys
from typing import Any


def is_graph(batch: Any) -> bool:
    """Whether it is a `Data`, or a `Batch` of them."""
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(batch, library.Data)


def loads_graphs(loader: Any) -> bool:
    """Whether it is torch_geometric's own DataLoader, which joins whole graphs."""
    library = sys.modules.get("torch_geometric.loader")
    return library is not None and type(loader) is library.DataLoader


def label_selector(graph: Any) -> str | None:
    """The field, if any, which shows that the loss is not meant to be taken of all of `graph.y`."""
    return next((name for name in ("input_id", "edge_label", "train_mask") if name in graph), None)


def graph_targets(graph: Any) -> Any:
    """Its labels, or None if it has none or only some of them are to be trained on."""
    return None if label_selector(graph) else graph.y
