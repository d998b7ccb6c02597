"""An adapter for each other library's arrays. None of them names an op."""
