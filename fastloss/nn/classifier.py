"""A cosine classifier that uses only PyTorch, so that its saved and exported forms load without fastloss."""

import torch
import torch.nn.functional as F
from torch import fx, nn


def build_classifier(weight: nn.Parameter, sub_centers: int) -> nn.Module:
    graph = fx.Graph()
    embeddings = graph.placeholder("embeddings")
    centers = graph.get_attr("weight")

    def normalize_rows(rows: fx.Node) -> fx.Node:
        """Uses at least float32, because a large norm, or the reciprocal of a zero norm, overflows in fp16."""
        dtype = graph.call_function(torch.promote_types, (graph.call_function(getattr, (rows, "dtype")), torch.float32))
        rows = graph.call_function(F.normalize, (graph.call_method("to", (rows, dtype)),), {"dim": -1})
        return graph.call_method("type_as", (rows, centers))

    cosines = graph.call_function(F.linear, (normalize_rows(embeddings), normalize_rows(centers)))
    if sub_centers > 1:
        sub_center_cosines = graph.call_function(torch.unflatten, (cosines, -1, (-1, sub_centers)))
        cosines = graph.call_function(torch.amax, (sub_center_cosines, -1))
    graph.output(cosines)
    return fx.GraphModule({"weight": weight}, graph, class_name="Classifier")
