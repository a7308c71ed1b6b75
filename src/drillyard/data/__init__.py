"""Users' data: files into rows, rows into conversations, and the order in which they are trained on."""
