"""What is made of a model's predictions: thresholds, the best epoch, each class's scores, the files of predictions."""
