"""The keys and data sets of NVIDIA's NeMo RL."""
