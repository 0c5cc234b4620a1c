"""Training sets and fine-tuning, for V-ABS's verifier and for AdaTooler-V's agent."""
