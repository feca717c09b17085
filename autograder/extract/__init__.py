"""Stage 2: find a student's answers in their notebooks, with the code that those need."""
