"""The ranks of one trainer, each with a share of every batch.

_team            their votes, meetings and broadcasts
_replicas        making their copies of a model equal
_gradients       summing gradients during the backward pass
_buckets         gradients packed side by side
_carriers        what sums a bucket: MPI or torch.distributed
_process_groups  starting torch.distributed
"""
