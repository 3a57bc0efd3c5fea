"""Other people's libraries, locally and under `remotedev run`. See docs/libraries.md."""
