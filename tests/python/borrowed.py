"""A tensor of a library that Vitrify knows only by DLPack."""

import torch


class Foreign:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def from_dlpack(tensor):
    return Foreign(torch.from_dlpack(tensor))
