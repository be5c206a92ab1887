"""Mixtures of experts: running stacked experts, and recording and replaying which experts each token goes to."""
