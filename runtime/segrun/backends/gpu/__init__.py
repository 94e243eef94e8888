"""What the GPU backends share: one captured graph per input shape, and a cache of them."""
