"""Kernels that can run a stranger's code.

In the grader's process: `launcher` starts kernels, `session` talks to one, `usage` watches it.
In the others: `warm` imports torch once and forks, `confinement` shuts each child in, with
`landlock`, `bubblewrap` and `seccomp`, and `server` has `kernel` run the code. Round that code,
`watch` (with `instrument`), `seals` and `meters` observe what an answer does.
"""
