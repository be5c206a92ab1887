"""What a policy acts in, and how it is rewarded."""
