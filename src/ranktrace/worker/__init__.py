"""Code that runs inside a worker.

It is loaded by path into the workload's own interpreter (Python 3.9 or later), where ranktrace
may not be installed. So it imports only the standard library, torch and, relatively, itself.
"""
