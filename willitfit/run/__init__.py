"""`willitfit run`: does a script fit, on which card, how large can it be, and what would make it fit.

Read in this order. `answer` takes a `job`. `once` runs it under a `watcher`, and `verdict`, `notes` and
`advice` fill in a `report`, which `text` and `page` show. `needs`, `largest`, `all_cards` and `what_if`
run the script again: `trials` asks a `warm_parent`, which has done the imports, for a fork each time.
"""
