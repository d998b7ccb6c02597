"""Arrays as arguments: their types, shapes, axes and layouts."""
