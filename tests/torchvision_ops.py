"""A pytest plugin that lets PyPI's torchvision be imported beside a CPU-only torch.

Its compiled operators need CUDA's libraries, and it fails on import if these two are not declared.
Image processors use none of them.
"""

import torch

if torch.__version__.endswith("+cpu"):
    for name in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{name}", schema)
