"""The user's own network that the stored files were made from."""

from torch import nn


def tiny(num_classes):
    def stage(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*stage(3, 8), *stage(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))


def upsampling(num_classes):
    """Release 1 left its first layer out of the FLOPs."""
    return nn.Sequential(nn.ConvTranspose2d(3, 3, 1), *tiny(num_classes))
