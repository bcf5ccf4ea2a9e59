"""The MCP proxy: it forwards each message's bytes, parses a copy, and journals it.

`downstream` faces the agent and `upstream` faces the servers. The modules here sit between them,
and reach the trial only through `protocol.types.RelayContext`. The relay never retries a call.

To start reading, follow one `tools/call`:

1. `stateward.trial.routes` (or `stateward.server.fixed_urls`) routes the POST to
   `downstream.endpoint.Endpoint.handle`. On stdio, `downstream.dispatch.StreamConnection` reads it.
2. `downstream.dispatch.find_trial` parses it, and finds the trial's `Relay`.
3. `downstream.dispatch.admit_packet` gets a transport from `session.Session.bind`, and calls
   `forwarding.ForwardedRequest.admit`, which calls `relay.Relay.admit`.
4. `admission.Admission.admit` applies the policy, journals the request (`JournalWriter.require`),
   and notifies the trial (`calls.Calls.start`).
5. `ForwardedRequest.complete` sends it with `upstream.transport.Transport.send`. The transport
   hands the reply to `ForwardedRequest.receive`, and that to `handle_reply`.
6. `Relay.record_reply` journals the reply, and has the changes captured (`Calls.stop`).
7. The reply goes to a `sink.MessageSink`, such as `downstream.http_response.HttpResponse`.

Entries leave the relay through `stateward.trial.recorder.TrialRecorder.append`, for
`stateward.record.storage.journal`. The same recorder asks each `ChangeTracker` for a call's changes.

    forwarding       one packet from the agent, and its replies
    session          one agent's session with one server, across trials
    relay            one trial's traffic
    admission        whether a message may reach the server
    calls            the state of each tool call, and draining at the trial's end
    server_requests  requests from the server to the agent
    tool_lister      asks for the tools' hints where no agent has
    journal_writer   the relay's journal entries
    identity         the agent, the user and the trace that a request names
    jwt_verifier     checks a token against the suite's keys
    sink             where messages for the agent go
    policy/          tool rules and faults
    protocol/        JSON-RPC, framing, and the interface to a trial
"""
