"""Stage 1: from a download to each student's notebooks. Uploads are read in place and never changed.

`download` says whose each of the `files` is, by the names that an `lms` gives or by `folders`, and
returns `uploads`. `notebooks` finds the notebooks in one of them.
"""
