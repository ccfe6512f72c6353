"""Published claims about 4-bit RL, tried on the testbed. It is no part of the wheel."""
