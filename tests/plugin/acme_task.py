"""A task written against the public contract alone: sound goes up, and text comes back."""

from loadtest.tasks import Call, Response, Task


def calls(job):
    def call(sound):
        reply = Response()

        def read(record):
            record.input_tokens = len(sound)
            if b"HEARD" not in reply.body:
                reply.fault = ("silence", "The server heard nothing.")

        headers = {"content-type": "audio/wav"}
        return Call(path="/listen", body=sound, headers=headers, response=reply, read=read)

    return call


TASK = Task(name="speech", calls=calls, text_of=lambda call: call.response.body.decode().strip('"'))
