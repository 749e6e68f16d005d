"""Which record belongs to a turn, and what to do with it. Nothing here knows an API's key names.

The terms are defined in `edges/__init__.py`. In the order in which a request meets them:

    history      reads a request into `steps`
    echoes       pairs the turns that go upstream with the client's own; `client_side` knows what edge 1 added
    keys         names the ways to find a turn's record; `format_1` has those of old stores
    matching     CHOOSES the record
    restore      decides what the turn should hold; `decision` writes that, and `plan` makes the body
    attempts     reacts to a refusal, with a remedy from `recovery`
    explain      says why a turn has no state

Those are pure, and right with no cache. Two parts are not pure:

    repository   STORES and reads records, and says when a cached one will do
    incremental  skips work that an earlier request has done. It may change the time that a request takes and nothing
                 else, so it can be deleted.
"""
