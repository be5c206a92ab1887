"""The rules that turn a gradient into a change of the weights: AdamW, 8-bit AdamW and Muon.

They work on a rank's `Part`s, so every backend and layout shares them.
"""
