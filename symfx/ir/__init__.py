"""The scalar IR, in which each op and each format is described once for every target.

`scalar` has expressions and their arithmetic. `index` adds what only a kernel needs: loops, indices,
loads and reductions. `elementary` and `special` are functions written in the IR, and `verify`
checks an expression against its rules.
"""
