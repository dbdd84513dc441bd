"""The models that `open_model` returns, and all that is specific to a provider or a wire protocol.

A wire protocol is a format of requests and replies, such as Chat Completions. A provider is a
service that speaks one, such as Groq. One call to a model goes through these files:

1. `http_model.py` has `HttpModel.generate`, which the loop calls.
2. `adapting.py` fits the request's schemas to the model's profile, with `schemas/`. `profiles/`
   works that profile out.
3. The protocol's `encode.py` turns the request into bytes, with `transcript.py`.
4. `http/` posts them, and splits the response into frames. `access.py` has found the address and
   the key, or a source of credentials that expire (`credentials.py`, `clouds/`).
5. The protocol's `decode.py` writes each frame to the reply's draft, with `decoding.py`, and its
   `usage.py` reads the counts. `billing/` says what they cost.
6. `failures/` turns an error from the provider into a `ModelError`. Only the loop retries.

To add a provider that speaks one of these protocols, add a `Provider` to the table in
`providers.py`. That is all the code that `open_model("yours:NAME")` needs. List it in
docs/guides/models.md too. To describe a new family of models, add rows to `profiles/families.py`.

To add a wire protocol:

1. Make a folder like `gemini/`. Its `encode.py` has an `encode` function and a subclass of
   `Transcript`, and its `decode.py` has a subclass of `Decoder`. Neither does any I/O.
2. Add a `Wire` for it to `WIRES` in `wires.py`.
3. Add its name to `ProtocolName` in `providers.py`, and add a provider that speaks it.
4. To test it offline, add the server's side of it to `tallyloop/testing/wires/`.

A model that is not reached over HTTP needs none of this. Subclass `tallyloop.GenerativeModel`.
"""
