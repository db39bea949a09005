"""The query engine: the only code that calls the model. Attack methods propose candidates to it.

The call chain is `runner` (pending inputs), `execution` (processes), `scheduler` (model batches),
`attack_state` (one input), `search_loop` (its methods) and `query_cache` (its queries).
`budget` enforces the query budget, `access_filter` the threat model's access and `best_example` its eps.
"""
