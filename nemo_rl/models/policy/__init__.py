"""The training side: one interface, one worker, and the backends behind them."""
