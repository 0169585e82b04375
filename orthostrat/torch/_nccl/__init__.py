"""The features of torch's own NCCL backend that only CUDA tensors have."""
