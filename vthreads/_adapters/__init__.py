"""C libraries, the stdlib's and others: ways to call them without holding up a carrier.

Each public function of an adapter takes the original call and returns its replacement.
"""
