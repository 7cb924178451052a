"""Where a model's weights and gradients lie on the ranks.

_parts      the module, optimizer and scheduler, with `_optimizers` and `_schedulers` (several as one)
_layout     the interface, and the default: a whole copy on each rank, kept equal by `_replicas`
_gradients  summing gradients during the backward pass, packed in `_buckets`
_sharded    a shard of each weight on each rank, with `_shards` (its values) and `_sharded_passes` (FSDP2)
_subgrids/  each of the `_branches` on ranks of its own; `_slice` cuts samples into their pieces
_placement  which layout a model has
"""
