"""How an env's spaces become a network's inputs and outputs."""
