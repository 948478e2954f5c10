"""The kernels. Each is a frozen description of its fixed sizes, whose `emit` writes the loop that every thread runs.

A row's result never depends on the rows beside it or on the thread that computes it: vector lanes run across
outputs, and each sum has one order.
"""
