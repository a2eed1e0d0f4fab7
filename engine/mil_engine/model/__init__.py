"""What a trained model is: its recipe, its classes and calibration, and its bundle."""
