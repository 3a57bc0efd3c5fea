"""A launcher that adds a round-trip time: delay.py MILLISECONDS COMMAND..."""

import asyncio
import os
import sys


async def carry(reader, descriptor, seconds):
    loop, line = asyncio.get_running_loop(), asyncio.Queue()
    transport, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(descriptor, "wb"))

    async def deliver():
        while (item := await line.get())[1]:
            await asyncio.sleep(item[0] - loop.time())
            transport.write(item[1])
        transport.close()

    delivering = asyncio.create_task(deliver())
    while True:
        data = await reader.read(1 << 20)
        line.put_nowait((loop.time() + seconds, data))
        if not data:
            return await delivering


async def reader_of(descriptor):
    reader = asyncio.StreamReader(limit=1 << 20)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb")
    )
    return reader


async def main(milliseconds, *command):
    (their_input, to_them), (from_them, their_output) = os.pipe(), os.pipe()
    child = await asyncio.create_subprocess_exec(*command, stdin=their_input, stdout=their_output)
    os.close(their_input)
    os.close(their_output)
    each_way = float(milliseconds) / 2000
    inward = asyncio.create_task(carry(await reader_of(0), to_them, each_way))
    await carry(await reader_of(from_them), 1, each_way)
    inward.cancel()
    return await child.wait()


sys.exit(asyncio.run(main(*sys.argv[1:])))
