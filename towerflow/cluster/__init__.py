"""Where worker processes start, and who watches them."""
