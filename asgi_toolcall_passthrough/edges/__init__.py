"""The four places where the middleware meets a request.

    client ──1──▶ ┌ middleware ┐ ──▶ wrapped proxy ──▶ ┌ tap ┐ ──2──▶ vendor
    client ◀──4── └────────────┘ ◀── (typed models) ◀── └─────┘ ◀──3── vendor

    edge 1   Name the tenant. Take out what edge 4 added.                       client.py
    edge 2   Restore vendor state, and take the tags off.                       vendor.py
    edge 3   Record vendor state, and tag weak ids.                             vendor.py
    edge 4   Give a client the call fields that the proxy dropped.              client_reply.py

A router can send any call where no tap sees it. So edge 4 also records what the client is shown (`shown.py`), and
edge 1 restores that. This is the *fallback*. Edge 2 takes it out again for a vendor that may not have it.
Both sides use one driver, `ModelCall` in `driver.py`, which does the I/O around the decisions of `ledger/`.
`losses.py` warns of turns that go without their state, and `lanes.py` moves long work off the event loop.

Terms:

    turn      One reply of the assistant, as it stands in a reply or in a later request's history.
    entry     One element of a history: a message, a content or an item.
    step      A turn, and the messages and results that follow it.
    field     One piece of vendor state on a turn, such as a signature or a list of thinking blocks.
    record    What is stored about a turn.
    dialect   One API's way to write all of these.
    tap       Our hook in the proxy's HTTP client.
    tenant    Whose records a request can use: by default, those of its credential.
    caller    Who is asking within a tenant, as far as the request tells.
    origin    Where a field came from: a host and a family of models.
    long id   A call's id that is long and random, so that no other call has it.
    tag       A random ending that we give to an id, which makes it a long one.
    anchor    The last long id before a turn.
    twins     The same reply to the same input.
    echo      A turn, or a field, as the client sends it back.
    stamp     When a record was made. It also names the record.
    marker    A stored note that a tenant has records for a model.
    remedy    What a vendor takes in place of fields that it has refused.
"""
