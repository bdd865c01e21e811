# The tests of daemon/checkpoint.
