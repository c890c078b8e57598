"""What watches workers from beside them, one process per node."""
