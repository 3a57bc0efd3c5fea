"""A launcher that is a slow link: slow_link.py MILLISECONDS MEGABITS COMMAND...

The first is the round-trip time. The second bounds each direction, and may be "inf".
"""

import asyncio
import os
import sys

BUFFER_SECONDS = 0.05


async def carry(reader, descriptor, delay, rate):
    loop, line, free_at = asyncio.get_running_loop(), asyncio.Queue(), 0.0
    transport, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(descriptor, "wb"))

    async def deliver():
        while (item := await line.get())[1]:
            await asyncio.sleep(item[0] - loop.time())
            transport.write(item[1])
        transport.close()

    delivering = asyncio.create_task(deliver())
    while True:
        await asyncio.sleep(free_at - loop.time() - BUFFER_SECONDS)
        data = await reader.read(1 << 16)
        free_at = max(free_at, loop.time()) + len(data) / rate
        line.put_nowait((free_at + delay, data))
        if not data:
            return await delivering


async def reader_of(descriptor):
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb")
    )
    return reader


async def main(milliseconds, megabits, *command):
    (their_input, to_them), (from_them, their_output) = os.pipe(), os.pipe()
    child = await asyncio.create_subprocess_exec(*command, stdin=their_input, stdout=their_output)
    os.close(their_input)
    os.close(their_output)
    each_way = float(milliseconds) / 2000, float(megabits) * 1e6 / 8
    inward = asyncio.create_task(carry(await reader_of(0), to_them, *each_way))
    await carry(await reader_of(from_them), 1, *each_way)
    inward.cancel()
    return await child.wait()


def launcher(milliseconds, megabits="inf"):
    return [sys.executable, __file__, str(milliseconds), str(megabits)]


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
