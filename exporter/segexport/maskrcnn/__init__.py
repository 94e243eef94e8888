"""torchvision's Mask R-CNN. Importing `weights` does not need torchvision, which is an extra."""
