"""What AlphaZero is made of: its networks, its self-play and its gradient."""
