"""A task written against the public contract alone: sound goes up, and text comes back."""

import json

from loadtest.tasks import Call, Measure, Response, Task

BYTES_A_SECOND = 4


def calls(job):
    def call(sound):
        reply = Response()

        def read(record):
            heard = json.loads(reply.body)
            if "HEARD" not in heard["text"]:
                reply.fault = ("silence", "The server heard nothing.")
            record.audio_s = len(sound) / BYTES_A_SECOND
            record.decoding_ms = heard.get("decoding_ms")
            record.wer = heard.get("wer")

        headers = {"content-type": "audio/wav"}
        return Call(path="/listen", body=sound, headers=headers, response=reply, read=read)

    return call


TASK = Task(
    name="speech",
    calls=calls,
    text_of=lambda call: json.loads(call.response.body)["text"],
    latencies=("decoding_ms",),
    work=(Measure("audio_s", price_per=3600),),
    quality=(Measure("wer", unit="%", title="Word errors", better="lower"),),
)
