def quantise(*a): raise NotImplementedError
