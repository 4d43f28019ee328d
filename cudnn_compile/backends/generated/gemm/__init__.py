"""Matrix products, and the main loops that convolutions share with them."""
