"""An output layer's result, which is computed only if something needs it whole."""
