"""Who may call, and how a request and its reply cross the socket."""
