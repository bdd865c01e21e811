import signal

# A shell starts background commands with it ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
