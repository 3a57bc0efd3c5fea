"""What torch asks of a device in C++: the compiled core, or a stand-in without a compiler."""
