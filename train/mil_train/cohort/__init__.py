"""Which slides there are, their labels and patients, and who may see which."""
