"""Stage 5: the instructor's grade sheet, and what goes back to the LMS.

`layout` finds a sheet's students, `columns` this lab's column, and `matching` says which row is whose.
`deliver` fills in a copy with `rewrite`, and writes `upload` and `feedback_zip`.
"""
