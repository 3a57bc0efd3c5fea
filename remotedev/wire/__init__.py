"""What crosses a link: frames and messages. Standard library only, with no I/O. It travels."""
