"""Plain PyTorch in place of the GPU kernels of vLLM and Megatron, so that their own code can run on a CPU."""
