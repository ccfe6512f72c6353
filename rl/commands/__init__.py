"""The commands, and the Python functions behind them."""
