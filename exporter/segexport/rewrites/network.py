"""The rewrites of a PyTorch network, in the order in which they depend on each other."""

from segexport.network.model import Network
from segexport.rewrites.convs import fold_batch_norm, merge_parallel_convs
from segexport.rewrites.polyphase import apply_polyphase_upsampling


def apply_rewrites(network: Network) -> None:
    """Rewrite `network`, which must be in eval mode, in place."""
    fold_batch_norm(network)
    merge_parallel_convs(network)
    apply_polyphase_upsampling(network.head.prototype_branch)
