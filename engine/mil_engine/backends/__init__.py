"""The runtimes that run a bundle's encoder and heads, and the choice among them."""
