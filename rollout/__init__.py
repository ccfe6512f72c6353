"""Episodes and the engines that play them."""
