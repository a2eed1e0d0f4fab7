"""The methods that the two papers compare with. Each is one file, and one line in `mil_train.catalogue`."""
