"""Stage 4: from the records and the manual marks to scores, nbgrader's gradebook and the pages.

`publish` runs it and changes no record. `marks` joins what people gave in the `gradebook` and in
`written`.csv, `scores` and `lateness` make each student's standing, and the rest write pages.
"""
