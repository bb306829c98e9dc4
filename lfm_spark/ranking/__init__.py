"""From a trained model and a history to recommendations, explanations and other result tables."""
