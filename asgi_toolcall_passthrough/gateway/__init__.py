"""Tools that the gateway owns, and the loop that runs them."""
