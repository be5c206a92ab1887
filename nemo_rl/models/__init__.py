"""The models that train, the engines that sample, and the weights that pass between them."""
