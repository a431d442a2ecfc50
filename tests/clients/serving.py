"""A client's process: it answers each line of JSON, which names a function, with one line."""

import json
import os
import sys
import traceback


def serve(*functions):
    named = {function.__name__: function for function in functions}
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            reply = {"value": named[name](*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
