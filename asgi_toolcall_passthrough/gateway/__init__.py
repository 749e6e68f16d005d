"""Run the operator's tools on the server, in a loop over the wrapped app.

round          One call of the app within one client request.
hidden round   A round that called only our tools. The client does not see it, and later requests get it back.
native call    A call of a tool that the client declared in its API's own form, such as Anthropic's `web_search`.
               The client is shown it, as the vendor would show it.
composer       Makes one reply for the client out of all rounds.
"""
