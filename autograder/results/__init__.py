"""Stage 4: turn the records into scores, nbgrader's gradebook and feedback."""
