"""Reading a Sudoku from its picture, and filling it in."""
