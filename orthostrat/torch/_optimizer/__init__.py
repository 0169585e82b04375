"""`ShardedOptimizer`, and the clipping of gradients by the norm of a whole model."""
