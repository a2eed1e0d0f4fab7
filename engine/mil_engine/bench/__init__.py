"""What `mil-bench` measures and draws."""
